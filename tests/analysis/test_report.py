"""The page in real Chromium, with the network off."""

import random

import pandas as pd
import pytest

from scalesweep.analysis.report import charts
from scalesweep.analysis.report.answer import answer
from scalesweep.analysis.report.page import render
from scalesweep.analysis.stats.summary import summarize
from scalesweep.sweeps.tracking.publish import publish
from support.made_up import around, large_grid, store, summary, trials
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
        found = summarize(stored.trials(), 2.5)
        text = render(found, stored.manifest, answer(found, stored.manifest))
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
    assert page.locator("#failures tbody tr").count() == 1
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


def test_no_line_runs_along_a_charts_edge_and_cpu_ranks_are_not_called_gpus():
    points = [trials(around(100), batch_per_gpu=batch, peak_memory_gib=0.5) for batch in (8, 16)]
    assert charts.batch_curves(summary(*points)).axes[1].get_ylim()[1] > 0.55
    ranks = summary(*(trials(around(100), gpus=count, device="cpu") for count in (1, 2)))
    assert charts.frontier(ranks).axes[0].get_ylabel().startswith("CPU rank hours")


def test_predicted_figures_do_not_look_like_measured_ones(page, tmp_path):
    publish(store(trials(around(1000), gradient_mib=100.0), folder=tmp_path, price_per_gpu_hour=2), None)
    page.goto((tmp_path / "report.html").as_uri())
    rows = page.locator("#predictions tbody tr").all_inner_texts()
    assert len(rows) == 12 and all(("~" in row) == ("predicted" in row) != ("measured" in row) for row in rows)
    assert pd.read_parquet(tmp_path / "predictions.parquet")["predicted"].sum() == 10
