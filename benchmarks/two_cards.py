"""Does `predict --card` hold on the other card? python benchmarks/two_cards.py ONE OTHER [--measure FOLDER]

Each is a folder of results by script, such as tuning.py writes, from one card. The scripts are compared as they are.
With --measure, those of ONE that OTHER lacks are first measured into it, from that folder, on this machine's card.
"""

import argparse
import contextlib
from pathlib import Path

import pandas as pd
import ray
from public_scripts import MODERN, SCRIPTS

from scalesweep.analysis import load
from scalesweep.analysis.scale import cards, other_cards
from scalesweep.sweeps import run


def as_it_is(folder):
    summary = load(folder)
    return summary[summary["point"] == pd.read_parquet(folder / "trials.parquet")["point"].iloc[0]]


def measure(names, folder, out):
    out.mkdir(exist_ok=True)
    with ray.init(include_dashboard=False, log_to_driver=False, object_store_memory=2**28):
        for name in names:
            if not (out / name).exists():
                script = (SCRIPTS | MODERN)[name]
                sweep = {"name": name, "command": f"python {script.arguments()}", "repeats": 1}
                with contextlib.chdir(folder / script.folder):
                    run(sweep | {"measure": {"max_seconds": 3}}, out / name, mlflow=f"sqlite:///{out}/mlflow.db")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("one", type=Path)
parser.add_argument("other", type=Path)
parser.add_argument("--measure", type=Path, metavar="FOLDER")
options = parser.parse_args()
one, other, rows = options.one, options.other.absolute(), {}
names = sorted(each.parent.name for each in one.glob("*/trials.parquet"))
if options.measure:
    measure(names, options.measure.absolute(), other)
for name in (each for each in names if (other / each).exists()):
    measured = as_it_is(other / name).iloc[0]
    own, predicted = other_cards.forecast(as_it_is(one / name), {measured["card"]: None}, cards.table(), [1])[1].iloc
    rate = measured["samples_per_s"]
    rows[name] = {"own": own["samples_per_s"], "predicted": predicted["samples_per_s"], "measured": rate}
    rows[name] |= {"error": predicted["samples_per_s"] / rate - 1, "limit": predicted["limit"]}
    rows[name]["held"] = predicted["samples_per_s_low"] <= rate <= predicted["samples_per_s_high"]
table = pd.DataFrame.from_dict(rows, orient="index")
print(table.round(3).to_string(), f"median error: {table['error'].abs().median():.1%}", sep="\n")
