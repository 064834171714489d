"""`predict --card`, on made-up steps whose time on the other card can be worked out by hand."""

import json

import pytest

from scalesweep.analysis.record.recipes import save_recipe
from scalesweep.analysis.report import cards as report
from scalesweep.analysis.scale import cards
from scalesweep.analysis.scale.other_cards import forecast
from scalesweep.analysis.stats.runs import Length
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.recipe import Recipe
from support import made_up, scalesweep

OWN = {"memory_gib": 80, "gb_per_s": 1000, "fp32": 10, "tf32": 50, "bf16": 100}
CARDS = {
    name: cards.Card(**OWN | changes)
    for name, changes in {
        "Card": {},
        "fast": {"bf16": 200},
        "wide": {"gb_per_s": 2000},
        "slow": {"bf16": 10},
        "old": {"tf32": None, "bf16": None},
        "small": {"memory_gib": 4},
    }.items()
}
PRODUCTS, COPIES, TINY = [["bf16", 10, 1e13, 1e6]], [["fp32", 10, 0, 8.5e10]], [["fp32", 50_000, 0, 1e3]]  # 100 ms each


def step(operators, kernels=100, host=0, waits=0, **more):
    """Of 32 samples."""
    probes = dict.fromkeys(["replay_host_ms", "replay_device_ms", "replay_alone_ms"], kernels + host)
    probes |= {
        "kernel_ms": kernels,
        "wait_ms": waits,
        "gradient_mib": 1,
        "operators": operators and json.dumps(operators),
    }
    return made_up.trials([32_000 / (kernels + host + waits)], **probes | more)


def rows(*points, card, gpus=(1,), **options):
    found = forecast(made_up.summary(*points), {card: 3.6}, CARDS, gpus, **options)[1]
    return found[found["card"] == card]


@pytest.mark.parametrize(
    ("point", "card", "step_ms", "limit"),
    [
        (step(PRODUCTS), "fast", 50, "compute"),
        (step(PRODUCTS), "wide", 100, "compute"),
        (step(COPIES), "fast", 100, "memory"),
        (step(COPIES), "wide", 50, "memory"),
        (step(TINY), "wide", 100, "small kernels"),
        (step([["tf32", 1, 5e12, 1]]), "old", 500, "compute"),
        (step(PRODUCTS, kernels=160), "fast", 110, "compute"),
        (step(PRODUCTS, kernels=20, host=80), "fast", 100, "host"),
        (step(PRODUCTS, kernels=20, host=80), "slow", 200, "compute"),
        (step(PRODUCTS, waits=100, workers=0), "fast", 150, "input"),
        (step(PRODUCTS, waits=100, workers=4), "fast", 200, "input"),
    ],
)
def test_only_the_limit_that_the_step_meets_matters(point, card, step_ms, limit):
    (row,) = rows(point, card=card).itertuples()
    assert (32_000 / row.samples_per_s, row.limit) == (pytest.approx(step_ms), limit)
    assert row.predicted and row.samples_per_s_low <= row.samples_per_s <= row.samples_per_s_high


@pytest.mark.parametrize(("more", "parts"), [({"rare_ms": 50}, (0, 50)), ({}, (50, 0)), ({"restart_ms": 50}, (50, 0))])
def test_time_in_which_no_batch_is_awaited_hides_no_slower_kernels(more, parts):
    """Rare long steps are the host's. The rest of what a replay saves is input, but not the loader's pace."""
    point = [row | {"wait_ms": 0.0} | more for row in step(PRODUCTS, waits=50, workers=4)]
    assert tuple(made_up.summary(point).iloc[0][["input_ms", "host_ms"]]) == pytest.approx(parts)
    assert 32_000 / rows(point, card="slow")["samples_per_s"].item() == pytest.approx(1000 + 50)


@pytest.mark.parametrize(("gpu_images", "step_ms"), [(False, 90), (True, 50)])
def test_decoding_holds_a_faster_card_back_only_where_the_workers_do_it(gpu_images, step_ms):
    point = step(PRODUCTS, workers=4, load_ms=360, load_cpu_ms=360, gpu_images=gpu_images)
    assert 32_000 / rows(point, card="fast")["samples_per_s"].item() == pytest.approx(step_ms)
    assert list(made_up.summary(point)["workers_needed"].dropna()) == ([] if gpu_images else [4])


@pytest.mark.parametrize(
    ("point", "factor"),
    [
        (step(PRODUCTS, kernels=2, host=98), 1.5),
        (step(PRODUCTS, kernels=2, waits=98, workers=4), 1.5),
        (step(PRODUCTS), 1.1),
    ],
)
def test_another_machines_host_is_in_doubt_as_far_as_it_sets_the_pace(point, factor):
    (row,) = rows(point, card="wide").itertuples()
    ends = row.samples_per_s / row.samples_per_s_low, row.samples_per_s_high / row.samples_per_s
    assert ends == pytest.approx((factor, factor), rel=0.02)


def test_the_run_keeps_its_samples_and_each_gpu_is_paid_for():
    found = rows(step(PRODUCTS, startup_s=10), card="fast", gpus=[1, 2], length=Length(steps=1000), links="nvlink")
    assert list(found["run_s"]) == pytest.approx([60, 35.5], rel=0.01)
    assert list(found["run_cost"]) == pytest.approx([0.06, 0.071], rel=0.01)


def test_a_card_that_cannot_run_it_gets_no_rate():
    for card, why in {"old": "it has no bf16", "small": "its 4 GiB cannot hold 4.0"}.items():
        (row,) = report.table(rows(step(PRODUCTS), card=card)).to_dict("records")
        assert row == {"card": card, "fits": "no", "limit": why}


def test_an_uncounted_point_takes_the_operators_of_a_point_like_it():
    points = step(None, cuda_graphs=True), step(COPIES, host=50, precision="fp32"), step(PRODUCTS, host=100)
    assert rows(*points, card="fast")["samples_per_s"].item() == pytest.approx(640)


@pytest.mark.parametrize(
    ("point", "error"),
    [
        (step(PRODUCTS, device="cpu"), "Run the sweep on a GPU"),
        (step(None), "Run the sweep on a GPU"),
        (step(PRODUCTS, card="Unheard"), "No card is called 'Unheard'.*--cards"),
        (step([["fp64", 1, 1e12, 1]]), "fp64"),
    ],
)
def test_what_cannot_be_predicted_is_refused(point, error):
    with pytest.raises(InputError, match=error):
        rows(point, card="fast")


def test_cards_are_found_as_people_and_the_driver_write_them():
    known = cards.table()
    names = {"a100": "A100", "RTX 4090": "RTX4090", "NVIDIA L4": "L4", "NVIDIA H100 80GB HBM3": "H100", "l40s": "L40S"}
    assert {name: cards.find(name, known) for name in names} == names
    with pytest.raises(InputError):
        cards.find("NVIDIA GeForce RTX 4090 Laptop GPU", known)


def test_the_command_takes_prices_and_cards_of_ones_own(tmp_path):
    made_up.store(step(PRODUCTS, card="NVIDIA H100 80GB HBM3"), folder=tmp_path).write_trials()
    (tmp_path / "mine.yaml").write_text(f"5080: {json.dumps(OWN)}\r\n", encoding="utf-16")
    options = ["--card", "l40s=$0.10", "--card", "5080", "--cards", "mine.yaml", "--price", "3", "--epochs", "2"]
    done = scalesweep("predict", ".", *options, cwd=tmp_path)
    print(done.stdout, done.stderr)
    assert done.stdout.startswith("Fastest   H100.\nCheapest  L40S.") and done.stdout.count("predicted  ~") == 2
    (tmp_path / "mine.yaml").write_text("A40: {memory_gib: 45}")
    for wrong, error in {"--card=L4=free": "a price is", "--card=A10": "A100", "--cards=mine.yaml": "gb_per_s"}.items():
        refused = scalesweep("predict", ".", "--card", "L4", wrong, cwd=tmp_path)
        assert refused.returncode == 2 and error in refused.stderr


def test_what_fits_in_the_cache_does_not_wait_for_memory():
    card = cards.Card(memory_gib=1, gb_per_s=100, fp32=1, l2_mib=20)
    small, large = (card.seconds([["fp32", 1, 0, mib * 2**20]])["memory"] for mib in (8, 110))
    assert small == 0 and large == pytest.approx(100 * 2**20 / 85e9)


@pytest.mark.parametrize(
    ("operators", "said"), [(PRODUCTS, "under its recipe."), (None, "without its recipe, at prec")]
)
def test_after_a_tuning_it_says_whether_the_recipe_is_in_the_prediction(tmp_path, operators, said):
    card = {"card": "NVIDIA H100 80GB HBM3"}
    tuned, plain = step(operators, precision="bf16", **card), step(COPIES, kernels=200, precision="fp32", **card)
    (store := made_up.store(tuned, plain, folder=tmp_path, tuned=True)).write_trials()
    save_recipe(store.folder, Recipe("cuda", tuned[0]["point"], {"precision": "bf16"}))
    assert f"The script {said}" in scalesweep("predict", ".", "--card", "L40S", cwd=tmp_path).stdout
