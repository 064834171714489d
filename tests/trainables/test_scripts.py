"""Unedited scripts of known cost: 30 ms for each batch of 4, unless a test says otherwise."""

import pytest

from scalesweep.sweeps.cli.terminal import one_line
from support import HERE, ROOT, assert_rate

TRAIN = f"python {HERE / 'scripts/train.py'}"
STEADY = {"min_seconds": 1, "max_seconds": 2}


def test_placeholders_are_arguments_and_the_scripts_own_settings_are_recorded(trial, tmp_path):
    text = "a b; touch pwned $(id) {gpus}"
    outcome = trial(params={"say": text}, script=f"{TRAIN} --batch {{batch_per_gpu}} --say {{say}}", batch_per_gpu=8)
    assert_rate(outcome, 8 / 0.03)
    assert f"said: {text}" in outcome.log and not (tmp_path / "pwned").exists()
    assert [outcome.figures[name] for name in ("cudnn_benchmark", "precision", "workers")] == [True, "tf32", 0]


def test_settings_are_applied_from_outside_against_the_scripts_own(trial):
    grid = {"cudnn_benchmark": False, "precision": "fp32", "batch_per_gpu": 8, "workers": 2}
    grid |= {"persistent_workers": True, "prefetch_factor": 16, "pin_memory": True}
    outcome = trial(script=f"{TRAIN} --sample 0.01 --first 1.5", measure=STEADY, probe=True, **grid)
    assert {name: outcome.figures[name] for name in grid} == grid
    assert_rate(outcome, 2 / 0.01)  # not the 267 that batches prefetched during the first step would allow


@pytest.mark.parametrize(
    ("arguments", "grid", "per_step"),
    [
        ("--accumulate 3", {}, 12),
        ("--habit two_optimizers", {}, 4),
        ("--habit scaler", {}, 4),
        ("--habit no_loader", {"batch_per_gpu": 4}, 4),
        ("--habit cycle --samples 20", {}, 4),
    ],
)
def test_samples_are_counted_as_delivered(trial, arguments, grid, per_step):
    outcome = trial(script=f"{TRAIN} {arguments}", **grid)
    assert_rate(outcome, 4 / 0.03)
    assert (
        outcome.figures["global_batch"]
        == per_step
        == pytest.approx(outcome.figures["samples_per_s"] / outcome.figures["steps_per_s"])
    )
    assert ("skipped_steps" in outcome.flags) == ("scaler" in arguments)


def test_validation_checkpoints_and_a_short_last_batch(trial):
    outcome = trial(script=f"{TRAIN} --habit validates --samples 18", measure=STEADY)
    assert_rate(outcome, 18 / 0.15)
    epochs = sum(outcome.steps[0]["epoch_start"]) - 1
    assert outcome.figures["validation_s"] == pytest.approx(0.18 * epochs)
    assert outcome.figures["checkpoint_s"] == pytest.approx(0.1 * epochs)


def test_input_wait_is_diagnosed(trial):
    outcome = trial(script=f"{TRAIN} --sample 0.02", probe=True)
    assert outcome.figures["bottleneck"] == "input"
    assert outcome.figures["ceiling"] == pytest.approx(4 / 0.03, rel=0.01)


@pytest.mark.parametrize(
    ("script", "grid", "gpus"),
    [
        (f"{TRAIN} --habit ddp", {"gpus": 1}, 1),
        (f"torchrun --standalone --nproc_per_node 2 {HERE}/scripts/train.py --habit ddp", {}, 2),
        (f"{TRAIN} --habit by_hand", {"gpus": 2}, 2),
        (f"{TRAIN} --spawn {{gpus}}", {"gpus": 2}, 2),
        pytest.param(f"{TRAIN} --habit dp", {"gpus": 2, "batch_per_gpu": 4}, 2, marks=pytest.mark.gpu),
    ],
)
def test_ranks_however_they_start(trial, script, grid, gpus):
    outcome = trial(script=f"{script} --step 0.06", **grid)
    assert_rate(outcome, gpus * 4 / 0.06)
    assert (outcome.figures["batch_per_gpu"], outcome.figures["global_batch"]) == (4, 4 * gpus)


@pytest.mark.parametrize(
    ("arguments", "grid", "status", "words"),
    [
        ("--habit metrics_only", {"gpus": 2}, "skipped", "never exchange gradients"),
        ("--habit dp", {"gpus": 2}, "skipped", "trained on 1"),
        ("--say {workers}", {"workers": 2}, "skipped", "the training ran with 0"),
        (
            "--habit no_loader",
            {"batch_per_gpu": 4, "workers": 2, "job": {"swept": ["workers"]}},
            "invalid",
            "cannot reach",
        ),
        ("--steps 3 --say bye", {}, "failed", "before its rate could be measured"),
        ("--habit never_steps --steps 5 --say bye", {}, "failed", "without an optimizer step. Its last output:\nsaid"),
        ("--habit never_steps --samples 9", {"measure": {"timeout_seconds": 1}}, "timeout", "No optimizer step"),
    ],
)
def test_a_script_that_cannot_be_measured_says_why(trial, arguments, grid, status, words):
    outcome = trial(script=f"{TRAIN} {arguments}", **grid)
    assert outcome.status == status and words in outcome.error


def test_a_script_that_ends_before_its_window_gets_a_shorter_one(script):
    outcome = script("train(Net(), loader(4, 400))", measure={"min_seconds": 5, "max_seconds": 5})
    assert_rate(outcome, 4 / 0.02)
    assert "short_script" in outcome.flags


def test_a_crashs_progress_line_ends_with_its_cause(trial):
    outcome = trial(script=f"{TRAIN} --habit crash")
    assert outcome.status == "failed" and one_line(outcome.error).endswith("ValueError: planted crash")


@pytest.mark.parametrize("style", ["with_lightning", ("with_trainer")])
def test_frameworks_are_watched_through_their_own_loaders(trial, style):
    outcome = trial(script=f"python {ROOT}/benchmarks/scripts/{style}.py", workers=1, batch_per_gpu=8)
    assert outcome.status == "ok"
    assert (outcome.figures["workers"], outcome.figures["global_batch"]) == (1, 8)
    assert outcome.figures["length_source"] == "the Trainer"
