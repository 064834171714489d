"""Whether a change has left a loss curve as it was."""

import itertools
from collections.abc import Sequence

import numpy as np

_ROUNDING = 1e-3  # of the loss: the least spread, for a script that no seed changes

Curve = Sequence[float]


def drift(one: Curve, other: Curve) -> float:
    """The mean distance between two curves, step by step."""
    return float(np.abs(np.subtract(one, other)).mean())


def spread(seeds: Sequence[Curve]) -> float:
    """The largest drift between two of the script's own curves."""
    least = _ROUNDING * float(np.abs(seeds[0]).mean())
    return max([least, *itertools.starmap(drift, itertools.combinations(seeds, 2))])
