"""What does the answer cost? python benchmarks/search.py FOLDER [grid] [best] [stock]

ResNet-50 on JPEG files over 48 points, three ways: the full grid, `search: best`, and stock Tune on a sample. About
fifteen minutes on an H100; after Ctrl-C the same command goes on. Without a GPU the job is shrunk.
"""

import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
from loops import DEVICE
from stock import start_ray, stock_tune

from scalesweep.trainables.workloads import classifier

GPU = DEVICE == "cuda"
GRID = {
    "precision": ["fp32", "tf32", "bf16"],
    "batch_per_gpu": [64, 128] if GPU else [8],
    "cudnn_benchmark": [False, True],
    "workers": [2, 4, 8, 12] if GPU else [1],  # with one on each of 16 cores, a repeat is too unsteady to judge by
}
PARAMS = {} if GPU else {"model": "resnet18", "images": 4096, "size": 32}
MEASURE = {"min_seconds": 2, "max_seconds": 4, "tolerance": 0.02}
SWEEP = {"workload": "classifier", "params": PARAMS, "grid": {"gpus": 1} | GRID, "repeats": 1, "measure": MEASURE}
POINTS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]


def sweep(name):
    """Seconds for the whole command, with the start of Ray and of a new MLflow store."""
    (FOLDER / f"{name}.yaml").write_text(json.dumps(SWEEP | {"search": name}))
    command = ["run", f"{name}.yaml", "--out", name, "--mlflow", f"{name}.db"]
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "scalesweep.sweeps", *command], cwd=FOLDER, check=True)
    return time.monotonic() - began


def stock():
    """Seconds for each point of a sample that holds every value, and cudnn.benchmark's slow start in half."""
    sample = [{name: values[at % len(values)] for name, values in GRID.items()} for at in range(4)]
    for point, batch in zip(sample, itertools.cycle([0, -1, -1, 0])):
        point["batch_per_gpu"] = GRID["batch_per_gpu"][batch]
    job = {"workload": "classifier", "params": PARAMS, "seconds": MEASURE["min_seconds"], "whole_epochs": False}
    with start_ray():
        return list(stock_tune([job | sample[0] | {"seconds": 0}, *(job | point for point in sample)]))


def search():
    shutil.rmtree(FOLDER / "best", ignore_errors=True)  # one that was resumed would seem quick
    return sweep("best")


def compare():
    command_s, stock_s = (json.loads((FOLDER / f"{name}.json").read_text()) for name in ("best", "stock"))
    best, grid = (pd.read_parquet(FOLDER / name / "trials.parquet") for name in ("best", "grid"))
    rates = grid.groupby(list(GRID))["samples_per_s"].mean().sort_values(ascending=False)
    pick = pd.read_parquet(FOLDER / "best/summary.parquet").query("status == 'ok'").nlargest(1, "samples_per_s").iloc[0]
    print(rates.head().round(), f"\nthe search's pick: {pick[list(GRID)].to_dict()}, at {pick['samples_per_s']:.0f}")
    print(f"in the full grid it is {1 - rates[tuple(pick[list(GRID)])] / rates.max():.1%} short of the best")
    grid_s, all_stock_s = grid["trial_s"].sum(), len(POINTS) * sum(stock_s) / len(stock_s)
    print(f"{len(POINTS)} trials: full grid {grid_s:.0f} s, stock Tune {all_stock_s:.0f} s (from {len(stock_s)})")
    for what, seconds in ((f"{best['trial_s'].count()} trials", best["trial_s"].sum()), ("whole command", command_s)):
        print(f"the search's {what}: {seconds:.0f} s, {seconds / grid_s:.0%} and {seconds / all_stock_s:.0%} of those")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    (FOLDER := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    classifier.build(**PARAMS)  # writes the JPEG files, so that none of the three pays for that
    parts = {"grid": lambda: sweep("grid"), "best": search, "stock": stock}
    for part in sys.argv[2:] or parts:
        if not (file := FOLDER / f"{part}.json").exists():
            file.write_text(json.dumps(parts[part]()))
    if all((FOLDER / f"{part}.json").exists() for part in parts):
        compare()
