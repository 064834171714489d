"""Does the driver keep its pace in a long sweep? python benchmarks/driver.py [TRIALS...]

Runs trivial trials, each count in a process of its own. The driver's time is all the time that no trial was running,
from the first trial's start until the results are published and MLflow is complete.
"""

import resource
import subprocess
import sys
import tempfile
import time

import pandas as pd


def build(number):
    import torch

    from scalesweep.trainables import Workload

    return Workload(torch.nn.Linear(1, 1), torch.ones(10_000, 1), lambda model, batch: model(batch).sum())


def measure(count):
    from scalesweep.sweeps import run

    sweep = {"workload": f"{__file__}:build", "params": {"number": list(range(count))}, "repeats": 1, "diagnose": False}
    with tempfile.TemporaryDirectory() as out:
        run(sweep | {"measure": {"max_seconds": 0.001}}, out, device="cpu", mlflow=f"{out}/mlflow.db")
        ended, trials = time.time(), pd.read_parquet(f"{out}/trials.parquet")
    assert (trials["status"] == "ok").sum() == trials["mlflow_run_id"].nunique() == count
    between = (
        (trials["started_at_s"] + trials["trial_s"]).max() - trials["started_at_s"].min() - trials["trial_s"].sum()
    )
    whole = ended - trials["started_at_s"].min() - trials["trial_s"].sum()
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{count} trials: {1000 * whole / count:.0f} ms each, {1000 * between / count:.0f} in gaps; {memory:.2f} GiB")


if __name__ == "__main__":
    counts = sys.argv[1:] or ["200", "2000"]
    if len(counts) == 1:
        measure(int(counts[0]))
    else:
        for each in counts:
            subprocess.run([sys.executable, __file__, each], stderr=subprocess.DEVNULL, check=True)
