"""Searches through the Python interface, on one real Ray that the tests own."""

import pandas as pd
import pytest
import ray

from scalesweep.sweeps import run
from support import BRIEF, KNOWN, empty_store, scalesweep
from support.services import runs


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    ray.init("local", include_dashboard=False, log_to_driver=False, object_store_memory=2**27)
    empty_store(folder := tmp_path_factory.mktemp("store"))
    yield folder
    ray.shutdown()


@pytest.fixture
def sweep(store, tmp_path):
    def sweep(function, **content):
        usual = {"name": tmp_path.name, "workload": f"{KNOWN}:{function}", "measure": BRIEF, "repeats": 2}
        summary = run(usual | content, tmp_path, device="cpu", mlflow=str(store / "mlflow.db"))
        return summary, pd.read_parquet(tmp_path / "trials.parquet")

    return sweep


def test_the_winner_is_measured_afresh_and_the_rest_say_why_not(sweep, store, tmp_path):
    content = {"grid": {"workers": [0, 1, 2], "batch_per_gpu": 4}, "params": {"step_s": [0.1, 0.03, 0.2]}}
    summary, trials = sweep("sleepy", search="best", **content)
    best, first = summary[summary["status"] == "ok"].itertuples()
    assert (best.param_step_s, best.bottleneck, first.param_step_s, first.workers) == (0.03, "compute", 0.1, 0)
    fresh = trials[(trials["point"] == best.point) & ~trials["flags"].str.contains("search")]
    assert len(fresh) == best.repeats == 2 and best.samples_per_s == pytest.approx(fresh["samples_per_s"].mean())
    rest = summary[summary["status"] != "ok"]
    assert list(rest["status"]) == ["pruned"] * 7 and rest["error"].notna().all() and rest["samples_per_s"].isna().all()
    assert summary["search_samples_per_s"].count() <= 5 and len(runs(store, tmp_path.name)[2]) == len(trials)
    text = scalesweep("report", tmp_path, cwd=tmp_path).stdout
    print(text)
    assert "then measured afresh" in text and "over the grid's first point" in text

    assert len(sweep("sleepy", search="best", **content)[1]) == len(trials)
    content["params"] = {"step_s": 0.2}
    summary, _ = sweep("sleepy", **content, repeats=1, diagnose=False)  # a full grid does not reuse the looks
    assert summary.loc[summary["param_step_s"] == 0.2, ["status", "repeats"]].values.tolist() == [["ok", 1]] * 3


@pytest.mark.parametrize(
    ("function", "params", "largest"),
    [
        ("faulty", {"fault": "oom", "from_batch": 6}, 5),
        ("sleepy", {"samples": 3}, 3),
    ],
)
def test_the_largest_batch_is_found(sweep, tmp_path, function, params, largest):
    content = {"grid": {"batch_per_gpu": "max"}, "params": params, "diagnose": False}
    summary, trials = sweep(function, **content)
    assert summary.loc[summary["status"] == "ok", ["batch_per_gpu", "repeats"]].values.tolist() == [[largest, 2]]
    assert set(summary["status"]) <= {"ok", "oom", "pruned"} and largest + 1 in set(summary["batch_per_gpu"])
    assert sweep(function, **content)[1]["started_at_s"].tolist() == trials["started_at_s"].tolist()
    print(text := scalesweep("report", tmp_path, cwd=tmp_path).stdout)
    assert f"batch_per_gpu={largest}:" in text


@pytest.mark.parametrize("search", [("grid"), "best"])
def test_a_spent_budget_ends_with_the_best_so_far(sweep, search):
    summary, _ = sweep("sleepy", params={"tag": [1, 2, 3]}, search=search, budget_seconds=0.1)
    assert list(summary["status"]) == ["ok", "pruned", "pruned"] and "budget_seconds" in summary.at[1, "error"]
