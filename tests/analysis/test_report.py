"""The page in real Chromium, with the network off."""

import random

import pytest

from scalesweep.analysis.report.answer import answer
from scalesweep.analysis.report.page import render
from scalesweep.analysis.stats.summary import summarize
from support.made_up import around, large_grid, store, trials
from support.services import browser

HOSTILE = "</td><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\"> $\\x{ {{7*7}}"


@pytest.fixture(scope="module")
def page():
    with browser() as page:
        page.context.set_offline(True)
        yield page


@pytest.fixture
def show(page, tmp_path):
    def show(*points, **manifest):
        stored = store(*points, **manifest)
        summary = summarize(stored.trials(), 2.5)
        text = render(summary, stored.manifest, answer(summary, stored.manifest))
        (tmp_path / "report.html").write_text(text, encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        page.screenshot(path=tmp_path / "report.png", full_page=True)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not {"nan", "None", "<NA>", "inf"} & set(page.inner_text("body").replace(",", " ").split())
        return page

    return show


def test_one_point(show):
    assert "100 samples/s" in show(trials([100])).inner_text("#answer")


def test_no_figure_at_all(show):
    page = show(trials([None], status="failed", error="It broke."))
    assert "No answer" in page.inner_text("#answer") and "It broke." in page.inner_text("#failures")


def test_two_thousand_points_stay_a_short_page_and_sort_by_number(show):
    page = show(*large_grid(2000, 2, random.Random(0)))
    assert page.locator("img").count() == 4 and page.evaluate("document.body.scrollHeight") < 5000
    assert "predicted" in page.inner_text("#predictions") and page.locator("#failures tbody tr").count() == 1
    page.locator("#points th", has_text="samples/s").click()
    column = page.locator("#points th").all_inner_texts().index("samples/s") + 1
    cells = page.locator(f"#points td:nth-child({column})").all_inner_texts()
    rates = [float(cell.split()[0].replace(",", "")) for cell in cells]
    assert len(rates) == 1600 and rates == sorted(rates)


def test_users_text_stays_text(show):
    points = [trials(around(100 + batch), batch_per_gpu=batch, param_x=x) for batch in (8, 16) for x in (HOSTILE, "b")]
    page = show(*points, trials([None], param_x="c", status="failed", error=HOSTILE), name=HOSTILE, workload=HOSTILE)
    assert page.title() != "owned" and page.locator("script").count() == 1
    assert all(HOSTILE in page.text_content(part) for part in ("h1", "#points", "#failures"))
