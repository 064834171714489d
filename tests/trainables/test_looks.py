"""A search's look at a point with loader workers replays a few batches first."""

import pytest

from support import assert_figures

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def look(prune_below=0, **more):
    return {"job": {"kind": "search", "prune_below": prune_below} | more}


@pytest.mark.parametrize("device", DEVICES)
def test_a_point_that_cannot_win_gets_no_rate(trial, device):
    params = {"step_s": 0.04, "sample_s": 0.02, "first_s": 0.3}
    outcome = trial("sleepy", params, gpus=2, workers=1, **look(250, swept=("data",)))
    assert outcome.status == "pruned" and "samples_per_s" not in outcome.figures
    assert_figures(outcome, replay_host_ms=40, replay_device_ms=40)


@pytest.mark.parametrize("device", DEVICES)
def test_one_that_could_is_measured_with_its_loader_and_without_a_drain(trial, device):
    params = {"step_s": 0.02, "sample_s": 0.02, "first_s": 1}
    outcome = trial("sleepy", params, workers=2, prefetch_factor=16, **look(150))
    assert_figures(outcome, step_ms=40, replay_host_ms=20)
    assert outcome.figures["warmup_s"] > 1 and sum(outcome.steps[0]["epoch_start"]) == 1


@pytest.mark.parametrize("text", [False, True])
def test_batches_of_different_sizes_are_too_few_to_judge_by(trial, text):
    outcome = trial("ragged", {"text": text}, workers=1, **look(1e9))
    assert outcome.status == "ok" and "replay_host_ms" not in outcome.figures
