"""Does `predict --card` hold on another card? python benchmarks/two_cards.py FOLDER OUT [SCRIPT...]

OUT is what tuning.py has written on one card. From that, each script as it is gets a prediction for this machine's
card, and is then measured on it.
"""

import argparse
import contextlib
from pathlib import Path

import pandas as pd
import torch
from public_scripts import MODERN, SCRIPTS, trial

from scalesweep.analysis import load
from scalesweep.analysis.scale import cards, other_cards


def as_it_is(folder):
    summary = load(folder)
    return summary[summary["point"] == pd.read_parquet(folder / "trials.parquet")["point"].iloc[0]]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("scripts", nargs="*")
options = parser.parse_intermixed_args()
card, errors = torch.cuda.get_device_name(), []
for name in options.scripts or sorted(each.parent.name for each in options.out.glob("*/trials.parquet")):
    own, predicted = other_cards.forecast(as_it_is(options.out / name), {card: None}, cards.table(), [1])[1].iloc
    low, rate, high = (predicted[f"samples_per_s{end}"] for end in ("_low", "", "_high"))
    print(
        f"{name}: {own['samples_per_s']:,.0f} to {rate:,.0f} ({low:,.0f} to {high:,.0f}), {predicted['limit']}", end=""
    )
    script = (SCRIPTS | MODERN)[name]
    with contextlib.chdir(options.folder / script.folder):
        outcome = trial(script.arguments(), {}, 2)
    if measured := outcome.figures.get("samples_per_s"):
        errors.append(rate / measured - 1)
    print(f"; measured {measured:,.0f}, {errors[-1]:+.1%}" if measured else f"; {outcome.error}", flush=True)
print(f"median error: {pd.Series(errors).abs().median():.1%}")
