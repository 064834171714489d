"""Trials of known cost, on the played clock."""

import pytest

from scalesweep.trainables.process import host

STEADY = {"min_seconds": 1, "max_seconds": 2}


def assert_step(outcome, expected_ms):
    assert outcome.status == "ok" and outcome.figures["step_ms"] == pytest.approx(expected_ms, rel=0.01)


def test_a_sleep_in_the_model_sets_the_rate(trial):
    outcome = trial("sleepy", {"step_s": 0.04}, batch_per_gpu=8)
    assert_step(outcome, 40)
    assert outcome.figures["samples_per_s"] == pytest.approx(8 * outcome.figures["steps_per_s"])


@pytest.mark.parametrize(("workers", "expected_ms"), [(0, 90), (2, 40), (4, 20)])
def test_a_sleep_in_the_dataset_is_shared_among_workers(trial, workers, expected_ms):
    outcome = trial("sleepy", {"sample_s": 0.02}, workers=workers, measure=STEADY)
    assert_step(outcome, expected_ms)
    assert outcome.figures["window_steps"] % max(workers, 1) == 0


def test_a_slow_first_step_is_reported_apart(trial):
    outcome = trial("sleepy", {"step_s": 0.03, "first_s": 1.5})
    assert_step(outcome, 30)
    assert outcome.figures["warmup_s"] == pytest.approx(1.5 + 2 * 0.03)
    steps = outcome.steps[0]
    assert steps["warmup"][0] and steps["step_ms"][0] == pytest.approx(1530) and not steps["measured"][0]


def test_a_late_slow_step_that_never_recurs_is_warm_up(script):
    code = """
        model, calls = Net(), itertools.count()
        model.register_forward_pre_hook(lambda *_: time.sleep(2 * (next(calls) == 30)))
        train(model, loader(4, 4000))
        """
    outcome = script(code, measure={"min_seconds": 1, "max_seconds": 1})
    assert_step(outcome, 20)
    assert outcome.figures["warmup_steps"] > 30


def test_several_slow_steps_are_all_warm_up(trial):
    outcome = trial("sleepy", {"step_s": 0.03, "first_s": 0.06, "slow_steps": 8}, measure=STEADY)
    assert_step(outcome, 30)
    assert outcome.figures["warmup_steps"] >= 8


def test_batches_prefetched_during_warm_up_do_not_make_a_starved_job_look_fed(trial):
    # The 32 batches that pile up would last for 128 steps, longer than the window.
    params = {"step_s": 0.03, "sample_s": 0.02, "first_s": 1.5}
    assert_step(trial("sleepy", params, workers=2, prefetch_factor=16, measure=STEADY), 40)


def test_a_pause_that_recurs_counts(trial):
    outcome = trial("sleepy", {"step_s": 0.02, "tenth_s": 0.1}, measure={"min_seconds": 2, "max_seconds": 2})
    assert outcome.figures["step_ms"] == pytest.approx(30, rel=0.03)  # the median is 20


@pytest.mark.parametrize(("persistent", "expected_ms"), [(False, 70), (True, 30)])
def test_short_epochs_pay_for_restarting_their_workers(trial, persistent, expected_ms):
    params = {"step_s": 0.03, "start_s": 0.4, "samples": 40}
    outcome = trial("sleepy", params, workers=1, persistent_workers=persistent, measure=STEADY)
    assert_step(outcome, expected_ms)
    assert outcome.figures["window_steps"] % 10 == 0


def test_an_epoch_longer_than_the_window_pays_its_share_of_a_restart(trial):
    outcome = trial("sleepy", {"step_s": 0.03, "start_s": 1.5, "samples": 400}, workers=1)
    assert_step(outcome, 45)
    assert outcome.figures["window_steps"] < 100
    assert outcome.figures["restart_ms"] == pytest.approx(15, rel=0.01)


def test_two_ranks_count_the_samples_of_both(trial):
    outcome = trial("sleepy", {"step_s": 0.05}, gpus=2, batch_per_gpu=8)
    assert_step(outcome, 50)
    assert outcome.figures["samples_per_s"] == pytest.approx(16 * outcome.figures["steps_per_s"])
    assert set(outcome.steps) == {0, 1} and outcome.figures["threads"] == host.threads(2)


def test_a_rate_that_never_settles_is_flagged(trial):
    assert "unsteady" in trial("sleepy", {"drift_s": 0.001}, measure={"tolerance": 1e-6}).flags


def test_more_workers_than_cores_runs_and_is_flagged(trial):
    cores = trial("sleepy").figures["cores"]
    outcome = trial("sleepy", workers=cores + 1)
    assert outcome.status == "ok" and "workers_exceed_cores" in outcome.flags
