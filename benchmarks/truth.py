"""Are the figures true, and what does a trial cost? python benchmarks/truth.py [agreement] [cost] [stock] [--pairs N]

`agreement` sets scalesweep's rates against plain loops'. `cost` sets a trial's time against a bare forked process's,
and `stock` times the same under stock Tune. Without a GPU the workloads are shrunk.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from loops import DEVICE, in_fresh_process, plain_loop
from scipy import stats
from stock import start_ray, stock_tune

from scalesweep.sweeps import run
from scalesweep.sweeps.cli.progress import Progress

GPU = DEVICE == "cuda"
SMALL = {} if GPU else {"samples": 256, "size": 32}
RESNET = {"images": 1024} if GPU else {"model": "resnet18", "images": 128, "size": 32}
SHORT_STEP = {"batch_per_gpu": 64, "precision": "tf32", "data": "device"}
BRIEF_JOB = {"workload": "small-cnn", "params": SMALL, "seconds": 1} | SHORT_STEP


def sweep(workload, params, grid, repeats, seconds):
    """Its trials, in the order they ran."""
    with tempfile.TemporaryDirectory() as out:
        measure = {"min_seconds": seconds, "max_seconds": seconds}
        content = {"workload": workload, "params": params, "grid": grid, "repeats": repeats, "measure": measure}
        run(content | {"diagnose": False}, out, mlflow=MLFLOW)
        return pd.read_parquet(Path(out, "trials.parquet")).sort_values("started_at_s")


def compare(case, workload, params, grid, repeats):
    """The host's speed drifts, so a plain loop with the same settings runs after each trial, before the next."""
    pairs = []

    def after_trial(progress, task, row, left):
        settings = {name: row[name] if isinstance(value, list) else value for name, value in grid.items()}
        plain = in_fresh_process(plain_loop, 2, workload=workload, params=params, **settings)
        pairs.append(settings | {"ours": row["samples_per_s"], "plain": plain})
        print(pairs[-1], flush=True)

    with mock.patch.object(Progress, "trial", after_trial):
        sweep(workload, params, grid, repeats, 2)
    for settings, point in pd.DataFrame(pairs).groupby(list(grid)):
        ratios = np.log(point["ours"] / point["plain"])
        gap = f"{np.expm1(ratios.mean()):+.1%}"
        if len(ratios) > 1:
            gap += " (95%: {:+.1%} to {:+.1%})".format(*np.expm1(stats.ttest_1samp(ratios, 0).confidence_interval()))
        print(f"{case} {settings}: {point['ours'].mean():.0f} against {point['plain'].mean():.0f}, {gap}", flush=True)


def agreement():
    fp32 = {"batch_per_gpu": 64, "precision": "fp32", "data": "device", "workers": 8}
    compare("GPU-bound", "classifier", RESNET, fp32 | {"cudnn_benchmark": [False, True]}, 1)
    compare("short step", "small-cnn", SMALL, SHORT_STEP, options.pairs)
    loader = {"data": "loader", "workers": 8 if GPU else 1}
    compare("loader-bound", "small-cnn", SMALL, SHORT_STEP | loader, options.pairs)


def cost():
    ends = []
    for _ in range(5):
        in_fresh_process(plain_loop, **BRIEF_JOB)
        ends.append(time.time())
    ours, bare = np.diff(sweep("small-cnn", SMALL, SHORT_STEP, 5, 1)["started_at_s"]).mean(), np.diff(ends).mean()
    print(f"each further 1 s trial: scalesweep {ours:.2f} s, bare fork {bare:.2f} s, {ours - bare:+.2f} s", flush=True)


def stock():
    print(f"each further 1 s trial: stock Tune {stock_tune([BRIEF_JOB] * 3).mean():.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["agreement", "cost", "stock"])
    parser.add_argument("--pairs", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as store, start_ray():
        MLFLOW = f"sqlite:///{store}/mlflow.db"
        for part in options.parts:
            {"agreement": agreement, "cost": cost, "stock": stock}[part]()
