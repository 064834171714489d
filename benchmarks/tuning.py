"""What does `tune` gain on public scripts? python benchmarks/tuning.py FOLDER OUT [SCRIPT...] [--budget 5m]"""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

import pandas as pd
from public_scripts import MODERN, SCRIPTS

from scalesweep.sweeps import tune
from scalesweep.trainables.vocabulary.axes import label

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("scripts", nargs="*", default=SCRIPTS | MODERN)
parser.add_argument("--budget", default="5m")
options = parser.parse_intermixed_args()
home, gains = options.out.absolute(), []
home.mkdir(exist_ok=True)
store = f"sqlite:///{home}/mlflow.db"

for name in options.scripts:
    sweep = {"name": name, "command": f"python {(SCRIPTS | MODERN)[name].arguments()}"}
    with contextlib.chdir(options.folder / (SCRIPTS | MODERN)[name].folder):
        began = time.monotonic()
        recipe = tune(sweep, home / name, budget=options.budget, mlflow=store)
        gains.append(recipe["gain"])
        print(
            f"{name}: {recipe['gain']:.2f}x ({recipe['gain_low']:.2f} to {recipe['gain_high']:.2f}) over "
            f"{recipe['samples_per_s_before']:,.0f} samples/s, in {time.monotonic() - began:.0f} s, "
            f"with {label(recipe['settings']) or 'nothing'}",
            flush=True,
        )
        patched = pd.read_parquet(home / name / "trials.parquet").query("purpose.str.contains('patched')")
        if refusal := recipe["patch"].get("refusal"):
            print(f"  no patch: {refusal}")
        elif len(patched):
            print(f"  patched, it has {patched['samples_per_s'].iloc[-1] / recipe['samples_per_s']:.0%} of that rate")
        for each in recipe["rejected"]:
            print(f"  not {label(each['settings'])}: {each['reason'][-300:]}")
print(f"geometric mean: {statistics.geometric_mean(gains):.2f}x")
