"""Are the rates of other people's scripts true? python benchmarks/public.py FOLDER OUT [SCRIPT...] [--points N]

Sweeps each script of public_scripts.py over batch, workers, cudnn.benchmark and precision, into MLflow and Parquet,
and sets each rate against a stopwatch in the same process. Four points give each axis both of its values.
"""

import argparse
import contextlib
import itertools
import re
from pathlib import Path

import mlflow
import pandas as pd
import ray
from public_scripts import GPU, SCRIPTS

from scalesweep.sweeps import run

STOPWATCH = Path(__file__).absolute().parent / "scripts/stopwatch.py"
CORNERS = [(1, 1, 1, 1), (0, 0, 0, 0), (1, 0, 0, 1), (0, 1, 1, 0)]  # of batch, workers, cudnn.benchmark and precision
SHOWN = ["batch_per_gpu", "workers", "cudnn_benchmark", "precision", "samples_per_s", "tokens_per_s", "trial_s"]


def sweep(name, script):
    batches = [script.batch, script.batch // 2] if GPU else [4, 8]
    grid = {"batch_per_gpu": batches, "workers": [2, 12] if GPU else [0, 1], "cudnn_benchmark": [False, True]}
    grid["precision"] = ["fp32", "fp16" if name in ("cifar", "lstm", "dcgan") and GPU else "bf16"]
    corners = [dict(zip(grid, corner, strict=True)) for corner in CORNERS[: options.points]]
    command = f"python {STOPWATCH} {script.backwards} {script.arguments()}"
    if script.batch_option:
        command += f" {script.batch_option}={{batch_per_gpu}}"
        del grid["workers"]
    wanted = [{axis: values[corner[axis]] for axis, values in grid.items()} for corner in corners]
    everything = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    exclude = [point for point in everything if point not in wanted]
    measure = {"min_seconds": options.seconds, "max_seconds": options.seconds + 2, "timeout_seconds": 150}
    return {"name": name, "command": command, "grid": grid, "exclude": exclude, "repeats": 1, "measure": measure}


def stopwatch_rate(out, trial, steps):
    """Over the steps of the trial's window, at the batch that the point asked for."""
    log = (out / f"logs/{trial.trial}.log").read_text()
    times = {int(step): float(ms) for step, ms in re.findall(r"@(\d+) ([\d.]+)@", log)}
    window = steps.query("trial == @trial.trial and measured")["step"]
    first, last = window.min() - 1, min(window.max(), max(times))
    return 1000 * (last - first) * trial.batch_per_gpu / (times[last] - times[first])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("scripts", nargs="*", default=SCRIPTS)
parser.add_argument("--points", type=int, default=len(CORNERS))
parser.add_argument("--seconds", type=float, default=2, help="the shortest window; a long one holds whole epochs")
options = parser.parse_intermixed_args()
home = options.out.absolute()
home.mkdir(exist_ok=True)
store = f"sqlite:///{home}/mlflow.db"

with ray.init(include_dashboard=False, log_to_driver=False, object_store_memory=2**28):
    for name in options.scripts:
        with contextlib.chdir(options.folder / SCRIPTS[name].folder):
            summary = run(sweep(name, SCRIPTS[name]), home / name, mlflow=store)
        trials, steps = (pd.read_parquet(home / name / f"{table}.parquet") for table in ("trials", "steps"))
        for trial in trials.query("status != 'ok'").itertuples():
            print(name, trial.status, trial.error)
        trials = trials.query("status == 'ok'").merge(summary[["point", "bottleneck"]])
        trials["stopwatch"] = [stopwatch_rate(home / name, trial, steps) for trial in trials.itertuples()]
        trials["gap_percent"] = 100 * (trials["samples_per_s"] / trials["stopwatch"] - 1)
        trials["restart_percent"] = 100 * trials["restart_ms"] / trials["step_ms"]
        client = mlflow.MlflowClient(store)
        logged = [client.get_run(each).data.metrics["samples_per_s"] for each in trials["mlflow_run_id"]]
        assert logged == list(trials["samples_per_s"])
        table = trials[[*SHOWN, "stopwatch", "gap_percent", "restart_percent", "bottleneck", "flags"]]
        print(f"{name}\n{table.round(1).to_string(index=False)}", flush=True)
