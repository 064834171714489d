"""Does `predict --card` hold on the other card? python benchmarks/two_cards.py ONE OTHER

Each is a folder of results by script, such as tuning.py writes, from one card. The scripts are compared as they are.
"""

import sys
from pathlib import Path

import pandas as pd

from scalesweep.analysis import load
from scalesweep.analysis.scale import cards, other_cards


def as_it_is(folder):
    summary = load(folder)
    return summary[summary["point"] == pd.read_parquet(folder / "trials.parquet")["point"].iloc[0]]


one, other, rows = Path(sys.argv[1]), Path(sys.argv[2]), {}
for name in sorted(each.parent.name for each in one.glob("*/trials.parquet") if (other / each.parent.name).exists()):
    measured = as_it_is(other / name).iloc[0]
    own, predicted = other_cards.forecast(as_it_is(one / name), {measured["card"]: None}, cards.table(), [1])[1].iloc
    rate = measured["samples_per_s"]
    rows[name] = {"own": own["samples_per_s"], "predicted": predicted["samples_per_s"], "measured": rate}
    rows[name] |= {"error": predicted["samples_per_s"] / rate - 1, "limit": predicted["limit"]}
    rows[name]["held"] = predicted["samples_per_s_low"] <= rate <= predicted["samples_per_s_high"]
table = pd.DataFrame.from_dict(rows, orient="index")
print(table.round(3).to_string(), f"median error: {table['error'].abs().median():.1%}", sep="\n")
