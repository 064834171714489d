"""Are the figures true, and what does a trial cost? python benchmarks/truth.py [agreement] [cost]

`agreement` sets scalesweep against plain loops. `cost` sets it against stock Tune with MLflowLoggerCallback, and
against a bare forked process. Without a GPU the workloads are shrunk.
"""

import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import ray
from loops import DEVICE, in_fresh_process, plain_loop
from scipy import stats

from scalesweep.sweeps import run

GPU = DEVICE == "cuda"
ROUNDS = 3
SMALL = {} if GPU else {"samples": 256, "size": 32}
RESNET = {"images": 1024} if GPU else {"model": "resnet18", "images": 128, "size": 32}
SHORT_STEP = {"batch_per_gpu": 64, "precision": "tf32", "data": "device"}


def sweep(workload, params, grid, repeats, seconds):
    """Its trials, in the order they ran."""
    with tempfile.TemporaryDirectory() as out:
        measure = {"min_seconds": seconds, "max_seconds": seconds}
        content = {"workload": workload, "params": params, "grid": grid, "repeats": repeats, "measure": measure}
        run(content | {"diagnose": False}, out, mlflow=MLFLOW)
        return pd.read_parquet(Path(out, "trials.parquet")).sort_values("started_at_s")


def show(case, ours, plain):
    ours, plain = list(ours), list(plain)
    gap = f"{statistics.fmean(ours) / statistics.fmean(plain) - 1:+.1%}"
    if len(plain) > 1:
        ends = stats.ttest_ind(np.log(ours), np.log(plain), equal_var=False).confidence_interval()
        gap += " (95%: {:+.1%} to {:+.1%})".format(*np.expm1(ends))
    print(f"{case}: scalesweep {np.round(ours)}, plain loop {np.round(plain)} samples/s, {gap}", flush=True)


def agreement():
    fp32 = {"batch_per_gpu": 64, "precision": "fp32", "data": "device", "workers": 8}
    orders = [sweep("classifier", RESNET, fp32 | {"cudnn_benchmark": order}, 1, 2) for order in ([0, 1], [1, 0])]
    for trials in orders:
        print("in this order:", [(row.cudnn_benchmark, round(row.samples_per_s)) for row in trials.itertuples()])
    for on, trials in pd.concat(orders).groupby("cudnn_benchmark"):
        plain = in_fresh_process(plain_loop, "classifier", RESNET, 2, **fp32, cudnn_benchmark=bool(on))
        show(f"GPU-bound, cudnn_benchmark={on}", trials["samples_per_s"], [plain])

    cases = {"short step": SHORT_STEP, "loader-bound": SHORT_STEP | {"data": "loader", "workers": 8 if GPU else 1}}
    for case, settings in cases.items():
        loop = functools.partial(in_fresh_process, plain_loop, "small-cnn", SMALL, 2, **settings)
        ours, plain = [], []
        for _ in range(ROUNDS):  # the host's speed drifts, so the two take turns
            plain.append(loop())
            ours += list(sweep("small-cnn", SMALL, settings, 2, 2)["samples_per_s"])
            plain.append(loop())
        show(case, ours, plain)


def stock_trial(config):
    from loops import plain_loop
    from ray import tune

    tune.report({"samples_per_s": plain_loop(**config["job"]), "ended": time.time()})


def stock_tune(jobs):
    """Seconds for each trial after the first."""
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    whole_node = {"cpu": ray.cluster_resources()["CPU"], "gpu": int(GPU)}
    with tempfile.TemporaryDirectory() as scratch:
        results = tune.Tuner(
            tune.with_resources(stock_trial, whole_node),
            param_space={"job": tune.grid_search(jobs)},
            run_config=tune.RunConfig(
                storage_path=scratch, verbose=0, callbacks=[MLflowLoggerCallback(MLFLOW, experiment_name="stock")]
            ),
        ).fit()
    return np.diff(sorted(result.metrics["ended"] for result in results))


def cost():
    job = {"workload": "small-cnn", "params": SMALL, "seconds": 1} | SHORT_STEP
    ends = []
    for _ in range(4):
        in_fresh_process(plain_loop, **job)
        ends.append(time.time())
    ours = np.diff(sweep("small-cnn", SMALL, SHORT_STEP, 5, 1)["started_at_s"]).mean()
    bare, stock = np.diff(ends).mean(), stock_tune([job] * 3).mean()
    print(f"each further 1 s trial: scalesweep {ours:.2f} s, bare fork {bare:.2f} s, stock Tune {stock:.2f} s")
    print(f"that is {ours / stock:.0%} of stock Tune, and {ours - bare:+.2f} s on a bare fork")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        MLFLOW = f"sqlite:///{store}/mlflow.db"
        ray.init(include_dashboard=False, log_to_driver=False, object_store_memory=2**28)
        for part in sys.argv[1:] or ["agreement", "cost"]:
            {"agreement": agreement, "cost": cost}[part]()
