"""Finds a host that is slower than its peers at the same points."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

_SLOWER = 0.9  # hosts of one kind differ by less


def slowest(trials: pd.DataFrame) -> tuple[str, float] | None:
    """Its name, and its rate over theirs. `trials` all have a rate, and a `key` for each point."""
    alone = trials[trials["nodes"].fillna(1) == 1].dropna(subset="host")
    alone = alone[alone.groupby("key")["host"].transform("nunique") > 1]
    hosts, free = alone["host"].unique(), len(alone) - alone["key"].nunique() - 1

    def centred(values: pd.Series) -> pd.Series:
        return values - values.groupby(alone["key"]).transform("mean")

    rates, found = centred(alone["samples_per_s"].apply(np.log)), []
    for host in hosts if free > 0 else ():
        is_there = centred((alone["host"] == host).astype(float))
        effect = (is_there @ rates) / (is_there @ is_there)
        error = np.sqrt(((rates - effect * is_there) ** 2).sum() / free / (is_there @ is_there))
        if np.exp(effect) < _SLOWER and effect + stdtrit(free, 1 - 0.05 / len(hosts)) * error < 0:
            found.append((float(np.exp(effect)), str(host)))
    return min(found)[::-1] if found else None
