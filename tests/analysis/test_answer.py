import itertools
import re
import subprocess
import sys

import pytest

from scalesweep.analysis import effects, scaling
from scalesweep.analysis.diagnosis.flags import FLAGS, SLOWER
from scalesweep.analysis.report.answer import answer, with_pauses
from scalesweep.analysis.stats.summary import summarize
from scalesweep.sweeps.config import spec
from support import made_up
from support.made_up import around, summary, trials


def answered(*points, price=None, **manifest):
    described = made_up.store(*points, price_per_gpu_hour=price, **manifest).manifest
    return answer(summarize(made_up.store(*points).trials(), price, described.length), described)


def test_strong_and_weak_series_share_their_first_point_and_nothing_else():
    weak = [trials(around(rate), gpus=gpus) for gpus, rate in [(2, 200), (4, 380), (8, 400)]]
    strong = [trials(around(rate), "strong", gpus=gpus, global_batch=32) for gpus, rate in [(2, 160), (4, 170)]]
    series = scaling(summary(trials(around(100), "both"), *weak, *strong)).groupby("scaling")
    assert series["speedup"].agg(list).to_dict() == {
        "strong": pytest.approx([1, 1.6, 1.7]),
        "weak": pytest.approx([1, 2, 3.8, 4]),
    }
    assert series["worthwhile_gpus"].first().to_dict() == {"strong": 2, "weak": 4}


@pytest.mark.parametrize(("rates", "verb"), [(around(130), "do"), ([100, 130, 160], "may"), ([130], "may")])
def test_more_gpus_are_ruled_out_only_beyond_noise(rates, verb):
    assert f"more than 1 {verb} not pay" in answered(trials(around(100)), trials(rates, gpus=2))["Scaling"]


def test_cards_are_never_pooled():
    points = summary(trials(around(100), card="Old"), trials(around(300), card="New"), trials(around(500), gpus=2))
    assert list(points["samples_per_s"]) == pytest.approx([500, 300, 100]) and list(points["speedup"]) == [1, 1, 1]


def test_an_effect_that_depends_on_another_axis_says_so():
    rates = {(0, "fp32"): 100, (0, "bf16"): 100, (8, "fp32"): 200, (8, "bf16"): 800}
    points = [
        trials(around(rate), workers=workers, precision=precision, cudnn_benchmark=on)
        for (workers, precision), rate in rates.items()
        for on in (False, True)
    ]
    found = effects(summary(*points)).set_index("axis")
    assert found.loc["precision", ["ratio", "depends_on"]].tolist() == [pytest.approx(2), "workers"]
    assert found.at["cudnn_benchmark", "verdict"] == "tie"


def test_a_difference_within_noise_is_a_tie():
    assert "tie" in answered(trials([95, 100, 105]), trials([97, 102, 107], workers=2))["How sure"]
    assert "Ahead" in answered(trials(around(100)), trials(around(110), workers=2))["How sure"]


def test_a_new_batch_comes_with_a_caution_and_the_best_at_the_old_one():
    found = answered(trials(around(100)), trials(around(150), workers=4), trials(around(300), batch_per_gpu=64))
    assert found["Gain"].startswith("3.00x") and "convergence" in found["Caution"]
    assert "workers=4" in found["At your batch"] and "1.50x" in found["At your batch"]


@pytest.mark.parametrize("flag", ["nonfinite_loss", "skipped_steps", "shared_card"])
def test_an_unsound_figure_cannot_win(flag):
    found = answered(trials(around(100), precision="fp32"), trials(around(900), precision="fp16", flags=flag))
    assert found["Fastest"].startswith("precision=fp32")


def test_a_card_that_waits_for_python_is_not_told_to_change_precision():
    assert "grid.precision=bf16, which computes in bf16" in answered(trials([1000], kernel_ms=30.0))["Next"]
    found = answered(trials([1000], kernel_ms=20.0))
    assert found["Limit"].startswith("compute") and "grid.cuda_graphs=true" in found["Next"]


def test_a_remedy_that_the_sweep_tried_is_not_advised():
    reading = trials([1000], kernel_ms=10.0, read_loss=True)
    assert "grid.read_loss=false" in answered(reading)["Next"]
    assert "read_loss" not in answered(reading, trials([900], read_loss=False))["Next"]


def test_a_script_is_not_advised_what_cannot_reach_it():
    tried = dict.fromkeys(["cuda_graphs", "fused_optimizer", "compile"], True)
    no_loader = trials([1000], kernel_ms=10.0, data=None, replay_host_ms=None, **tried)
    assert "as {batch_per_gpu}" in answered(no_loader, scripted=True)["Next"]
    exchanging = trials([1000], gpus=2, replay_alone_ms=10.0, card_memory_gib=5.0)
    assert "grid.accumulate=4" in answered(exchanging)["Next"]
    assert "grid.accumulate" not in answered(exchanging, scripted=True)["Next"]


def test_a_search_is_said_to_have_measured_afresh_only_if_it_did():
    look, replayed = trials([120], flags="search"), trials([None], workers=2, flags="search", status="pruned")
    fresh = [row | {"trial": "fresh"} for row in trials([100])]
    assert answered(fresh, look, replayed)["How sure"].endswith("then measured afresh.")
    cut = trials([50], workers=4, flags="search,cut_short", status="pruned", error=SLOWER)
    assert "afresh" not in answered(look, cut)["How sure"]


def test_cost_and_the_frontier():
    points = [trials(around(rate), gpus=gpus) for gpus, rate in [(1, 1000), (2, 1600), (4, 1500)]]
    found = summary(*points, price=3.6).set_index("gpus")
    assert found["cost_per_epoch"].to_dict() == pytest.approx({1: 1, 2: 1.25, 4: 8 / 3})
    assert found["frontier"].to_dict() == {1: True, 2: True, 4: False} and found.at[1, "epoch_s"] == 1000
    assert answered(*points, price=3.6, objective="cost")["Cheapest"].startswith("gpus=1")


def test_a_lucky_look_does_not_outrank_the_winner_of_a_search():
    looks = trials([130, 90], workers=2, flags="search")
    fresh = [row | {"trial": f"fresh-{row['repeat']}"} for row in trials(around(100))]
    points = summary(fresh, trials([120], flags="search"), looks)
    assert points[["status", "search_samples_per_s"]].values.tolist() == [["ok", 120], ["pruned", 110]]
    assert points.at[0, "samples_per_s"] == pytest.approx(100)
    assert summary(looks).loc[0, ["status", "flags"]].tolist() == ["ok", "search"]


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("scalesweep.analysis.report.page, scalesweep.analysis.stats.comparison", {"torch", "ray", "mlflow"}),
        ("scalesweep.trainables.process.launch, scalesweep.trainables.process.trial", {"ray", "mlflow"}),
        ("scalesweep.sweeps.cli", {"torch", "ray", "mlflow", "pandas"}),
    ],
)
def test_imports_run_one_way(modules, unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not unwanted & set(loaded.split())


def test_an_efficiency_that_cannot_be_true_is_not_the_headline():
    found = answered(trials(around(100)), trials(around(402), gpus=2))
    assert "Gain" not in found and "not known" in found["Scaling"] and "201" not in "".join(found.values())


def test_no_ceiling_is_given_for_compute_or_from_a_sliver_of_the_step():
    assert "at most" not in answered(trials([1000], kernel_ms=25.0))["Limit"]
    fed = {"replay_device_ms": 0.5, "replay_alone_ms": 0.5, "kernel_ms": 0.5, "wait_ms": 32.0}
    assert "at most" not in answered(trials([1000], replay_host_ms=0.5, **fed))["Limit"]
    assert "at most 4,000" in answered(trials([1000], replay_host_ms=8.0, **fed))["Limit"]


def test_a_disturbed_repeat_counts_only_where_there_is_no_quiet_one():
    *quiet, last = trials([100, 102, 30])
    assert summary([*quiet, last | {"flags": "disturbed"}]).loc[0, ["samples_per_s", "flags"]].tolist() == [101, ""]
    found = answered(trials(around(50), flags="disturbed"), trials(around(105), gpus=2))
    assert "1 of 2 points" in found["Disturbed"] and "Gain" not in found and "not known" in found["Scaling"]


@pytest.mark.parametrize(("second", "margin", "flagged"), [(50, 0.12, 0), (97, 0.12, 2), (97, 0.06, 0), (50, 0.3, 1)])
def test_unsteady_is_raised_only_where_it_could_change_the_answer(second, margin, flagged):
    moving = {"flags": "unsteady", "window_margin": margin}
    points = summary(trials(around(100), **moving), trials(around(second), workers=2, **moving))
    assert points["flags"].str.contains("unsteady").sum() == flagged


def test_the_rate_with_its_pauses_is_given_beside_the_steady_one():
    found = answered(trials([1000], checkpoint_ms=8.0, validation_ms=24.0))
    assert "500 samples/s" in found["In all"] and "38% goes to validation and 12% goes to check" in found["In all"]


def test_it_follows_the_rate_that_the_answer_gives_and_counts_all_occasional_work():
    point = {"step_ms": 30.0, "validation_ms": float("nan"), "checkpoint_ms": float("nan"), "between_epochs_ms": 10.0}
    said = "You will get 600 samples/s, since of the time 25% goes to other occasional work."
    assert with_pauses(point, 800) == {"In all": said}


def test_a_label_names_no_axis_that_was_never_set():
    points = [trials([100 * gpus], gpus=gpus, workers=0, prefetch_factor=None) for gpus in (1, 2)]
    assert "null" not in "".join(answered(*points, trials([50], workers=2), trials([60], gpus=2, workers=2)).values())


@pytest.mark.parametrize("target", [{"workload": "small-cnn"}, {"command": "python -c pass"}])
def test_every_setting_that_is_advised_can_be_set(target):
    fast = dict.fromkeys(["replay_device_ms", "replay_alone_ms", "kernel_ms"], 4.0)
    limits = [fast | {"replay_host_ms": 4.0, "wait_ms": 28.0}, fast, {"kernel_ms": 4.0}, {}, {"replay_alone_ms": 4.0}]
    limits.append(limits[0] | {"restart_ms": 27.0, "workers": 2})
    tried = [{}, {"card_memory_gib": 5.0}, {"card_memory_gib": 5.0, "cuda_graphs": True, "precision": "bf16"}]
    tried += [{"pin_memory": True, "strategy": "dp"}, {"sync_batchnorm": True}]
    texts = list(FLAGS.values())
    for limit, settings in itertools.product(limits, tried):
        texts.append(answered(trials([2000], gpus=2, **limit | settings), scripted="command" in target)["Next"])
    advised = {found for text in texts for found in re.findall(r"--set (\S+?)[.,]?(?: |$)", text)}
    assert len(advised) >= 14 and not any("Try " in text for text in texts[len(FLAGS) :])
    assert all(spec.load(target, {}, [assignment]).points for assignment in advised)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({}, "55 min and $2.73, for 2 epochs, by the loop"),
        ({"epochs": 10}, "4 h 31 min and $13.60, for 10 epochs, by --epochs"),
        ({"steps": 500}, "56 s and $0.047, for 500 steps, by --steps"),
    ],
)
def test_the_answer_opens_with_the_whole_run(given, said):
    seen = {
        "run_steps": 62_500.0,
        "length_source": "the loop",
        "validation_ms": 20.0,
        "import_s": 5.0,
        "startup_s": 25.0,
    }
    found = answered(trials([1000], **seen), price=3.0, **given)
    assert next(iter(found.values())) == f"{said}. That counts the steps, the start and validation."
    assert "Run" not in answered(trials([1000]))
