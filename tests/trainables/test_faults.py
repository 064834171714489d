import pytest

from support import alive, notes


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("raise", "failed", "ValueError: planted <b>fault</b>"),
        ("oom", "oom", "allocate"),
        ("segfault", "failed", "SIGSEGV"),
        ("exit", "failed", "status 3"),
        ("hang", "timeout", "known.py"),
        ("missing", "failed", "/no/such/data"),
        pytest.param("oom", "oom", "CUDA out of memory", marks=pytest.mark.gpu),
    ],
)
def test_a_fault_is_an_outcome_and_leaves_no_process(trial, tmp_path, fault, status, words):
    limit = {"timeout_seconds": 4} if fault == "hang" else {}
    outcome = trial("faulty", {"fault": fault, "log": str(tmp_path)}, workers=2, measure=limit)
    assert outcome.status == status and words in outcome.error
    started, stepping = notes(tmp_path)
    assert len(stepping["workers"]) == 3
    assert not any(map(alive, [started["pid"], started["daemon"], *stepping["workers"]]))


def test_a_trial_that_the_budget_stops_asks_for_more_budget_and_not_for_a_longer_timeout(trial):
    outcome = trial("faulty", {"fault": "hang"}, job={"budget_s": 1})
    assert outcome.status == "timeout" and "--budget" in outcome.error and "timeout_seconds" not in outcome.error
    outcome = trial("faulty", {"fault": "hang"}, job={"budget_s": 900}, measure={"timeout_seconds": 1})
    assert "Raise measure.timeout_seconds" in outcome.error and "--budget" not in outcome.error


@pytest.mark.parametrize(("fault", "words"), [("segfault", "Rank 1 was killed by SIGSEGV"), ("raise", "planted")])
def test_one_dead_rank_ends_the_trial_and_is_named_as_the_cause(trial, fault, words):
    outcome = trial("faulty", {"fault": fault, "on_rank": 1}, gpus=2)
    assert outcome.status == "failed" and words in outcome.error


def test_a_loss_that_is_not_finite_is_flagged(trial):
    assert "nonfinite_loss" in trial("faulty", {"fault": "nan"}).flags
    assert {"nonfinite_loss", "skipped_steps"} <= set(trial("faulty", {"fault": "nan"}, precision="fp16").flags)
    assert "nonfinite_loss" not in trial("faulty").flags


def test_a_fault_in_a_probe_leaves_the_figure_standing(trial):
    outcome = trial("faulty", {"fault": "probe"}, gpus=2, probe=True)
    assert outcome.status == "ok" and outcome.figures["samples_per_s"] > 0 and "probes_failed" in outcome.flags
