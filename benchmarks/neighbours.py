"""Is a disturbed rate ever given as a true one? python benchmarks/neighbours.py OUT [cnn|fixed]

Sweeps a small CNN, or a step of fixed processor time, twice: on a quiet machine, and with two busy processes that
start halfway through the first repeat.
"""

import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd

from scalesweep.sweeps import run

out, busy = Path(sys.argv[1]).absolute(), []
out.mkdir(exist_ok=True)
grid = {"batch_per_gpu": [8, 12, 16, 24, 32, 48], "threads": [1, 2]}
sweep = {"workload": "small-cnn", "params": {"size": 32}, "grid": grid, "repeats": 2, "diagnose": False}
if sys.argv[2:] == ["fixed"]:
    sweep |= {"workload": f"{Path(__file__).absolute().parent}/scripts/fixed_work.py:build", "params": {}}
sweep["measure"] = {"min_seconds": 2, "max_seconds": 2}


def measure(name):
    return run(sweep, out / name, device="cpu", mlflow=f"{out}/mlflow.db").set_index(list(grid))


def disturb_halfway():
    while len(list(out.glob("busy/parts/*"))) < 6:  # of the first round's twelve
        time.sleep(0.5)
    busy.extend(subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2))


quiet = measure("quiet")
threading.Thread(target=disturb_halfway, daemon=True).start()
try:
    beside = measure("busy")
finally:
    for process in busy:
        process.kill()
ratio = beside["samples_per_s"] / quiet["samples_per_s"]
print(pd.DataFrame({"quiet flags": quiet["flags"], "ratio": ratio.round(2), "flags": beside["flags"]}).to_string())
