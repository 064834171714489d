"""What does `tune` gain on other people's scripts? python benchmarks/tuning.py FOLDER OUT [SCRIPT...] [--budget 5m]

With --compile, each script is also swept over torch.compile alone. With --doctor, `train-doctor fix` (PyPI) is run on
it too. That lets the script write its files, so give it a copy of the folder.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

from public_scripts import SCRIPTS

from scalesweep.sweeps import run, tune
from scalesweep.vocabulary.axes import label

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("scripts", nargs="*", default=SCRIPTS)
parser.add_argument("--budget", default="5m")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--doctor", action="store_true")
options = parser.parse_intermixed_args()
home, gains = options.out.absolute(), []
home.mkdir(exist_ok=True)
store = f"sqlite:///{home}/mlflow.db"

for name in options.scripts:
    sweep = {"name": name, "command": f"python {SCRIPTS[name].arguments()}"}
    with contextlib.chdir(options.folder / SCRIPTS[name].folder):
        began = time.monotonic()
        recipe = tune(sweep, home / name, budget=options.budget, mlflow=store)
        gains.append(recipe["gain"])
        print(
            f"{name}: {recipe['gain']:.2f}x ({recipe['gain_low']:.2f} to {recipe['gain_high']:.2f}) over "
            f"{recipe['samples_per_s_before']:,.0f} samples/s, in {time.monotonic() - began:.0f} s, "
            f"with {label(recipe['settings']) or 'nothing'}",
            flush=True,
        )
        for each in recipe["rejected"]:
            print(f"  not {label(each['settings'])}: {each['reason'][-300:]}")
        if options.compile:
            alone = {"grid": {"compile": [False, True]}, "measure": {"max_seconds": 3}, "diagnose": False}
            rates = run(sweep | alone, home / f"{name}-compile", mlflow=store).set_index("compile")["samples_per_s"]
            print(f"  torch.compile alone: {rates[True] / rates[False]:.2f}x")
        if options.doctor:
            fix = [sys.executable, "-m", "train_doctor", "fix", "--budget=2", "--repeats=4", "--no-card", "--quiet"]
            subprocess.run([*fix, f"--out={home}/doctor", "--", sys.executable, *SCRIPTS[name].arguments().split()])
print(f"geometric mean: {statistics.geometric_mean(gains):.2f}x")
