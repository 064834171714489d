"""Extends a series of rates whose step is not known, such as a published one.

The model is the loss of efficiency, in logarithms, at each doubling of the GPUs. The step from one GPU pays the fixed
price of exchanging gradients at all, and says little of later ones. Those lose a few percent each, unless the series
has begun to bend, in which case it goes on bending. A first step beyond one node has a cost of its own.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from scalesweep.trainables.vocabulary.errors import InputError

_USUAL_LOSS = 0.02  # per doubling, up to 8 GPUs
_LARGE_LOSS = 0.04  # per doubling beyond 8
_BEND = 0.05  # a doubling that lost more than this is a trend and not noise
_FAST_LINK, _SLOW_LINK = 100e9 / 8, 10e9 / 8  # bytes/s between nodes


@dataclass(frozen=True)
class _Loss:
    expected: float
    least: float
    most: float


def extend(series: pd.DataFrame, counts: list[int], gpus_per_node: int | None) -> pd.DataFrame:
    nodes = series["nodes"]
    held = (series["gpus"] / nodes).max()
    per_node = gpus_per_node or (held if nodes.max() > 1 else max(8, held))
    rows = [(count, *_at(series, int(count), per_node), count not in set(series["gpus"])) for count in counts]
    return pd.DataFrame(rows, columns=["gpus", "samples_per_s", "samples_per_s_low", "samples_per_s_high", "predicted"])


def one_series(frame: pd.DataFrame) -> pd.DataFrame:
    if missing := {"gpus", "samples_per_s"} - set(frame.columns):
        raise InputError(f"The frame lacks the column {min(missing)}. Pass rows of a summary, or add it.")
    series = frame.dropna(subset=["gpus", "samples_per_s"]).astype({"gpus": float, "samples_per_s": float})
    if series.empty or not (series[["gpus", "samples_per_s"]] > 0).all(axis=None):
        raise InputError("The frame needs at least one measured row, with positive gpus and samples_per_s.")
    if series["gpus"].duplicated().any():
        raise InputError("A GPU count occurs twice, so this is more than one series. Select rows with equal settings.")
    return series.sort_values("gpus").reset_index(drop=True)


def _at(series: pd.DataFrame, count: int, per_node: float) -> tuple[float, float, float]:
    gpus, rates = series["gpus"].to_numpy(), series["samples_per_s"].to_numpy()
    near = series.iloc[int(np.abs(np.log(gpus / count)).argmin())]
    own = [near.get(f"samples_per_s_{end}", math.nan) / near["samples_per_s"] for end in ("low", "high")]
    if count == near["gpus"]:
        return near["samples_per_s"], near["samples_per_s"] * own[0], near["samples_per_s"] * own[1]
    costs = np.log(gpus / rates)
    cost = float(np.interp(math.log(count), np.log(gpus), costs))
    if count > gpus[-1]:
        loss = _beyond(series, count, per_node)
    elif count < gpus[0]:
        doublings = math.log2(gpus[0] / count)
        loss = _Loss(-_LARGE_LOSS * doublings, -0.3 * doublings, 0.03)
    else:  # anywhere between its neighbours' efficiencies
        above = int(np.searchsorted(gpus, count))
        around = costs[above - 1 : above + 1] - cost
        loss = _Loss(0, around.min() - 0.03, around.max() + 0.03)
    rate, low, high = (count * math.exp(-cost - each) for each in (loss.expected, loss.most, loss.least))
    return rate, low * float(np.fmin(own[0], 1)), high * float(np.fmax(own[1], 1))


def _beyond(series: pd.DataFrame, count: int, per_node: float) -> _Loss:
    gpus, rates = series["gpus"].to_numpy(), series["samples_per_s"].to_numpy()
    last, doublings = gpus[-1], math.log2(count / gpus[-1])
    usual = _USUAL_LOSS if count <= 8 else _LARGE_LOSS
    if len(gpus) == 1:
        bend, doubt = 0.0, 0.25
    else:
        recent = math.log((gpus[-1] / rates[-1]) / (gpus[-2] / rates[-2])) / math.log2(gpus[-1] / gpus[-2])
        if gpus[-2] == 1:  # mostly the fixed price, unless it is very large
            bend, doubt = max(0.0, recent - 0.2), max(0.0, recent) / 4
        elif gpus[-2] <= per_node < last:  # mostly the price of leaving the node, which is paid once
            bend, doubt = max(0.0, recent - _BEND) / 3, max(0.0, recent) / 3
        else:
            bend, doubt = max(0.0, recent - _BEND), 0.0
    strong = "global_batch" in series and len(gpus) > 1 and series["global_batch"].nunique() == 1
    if strong:  # Amdahl: as each GPU's share shrinks, the fixed part of a step weighs twice as much
        bend, doubt = min(math.log(2), 1.5 * max(0.0, recent)), max(doubt, 0.1)

    inside = doublings if strong or last > per_node else math.log2(min(count, per_node) / last)
    first_exchange = 0.05 if last == 1 else 0
    expected = usual * doublings + bend * inside + first_exchange
    most = expected + (0.085 + doubt) * doublings**0.75 + bend * doublings / 2
    least = expected - (0.025 + usual / 2) * doublings**0.75 - bend * inside / 2 - first_exchange
    if last <= per_node < count:
        fast, slow = (
            _network_loss(series.iloc[-1], count if strong else last, link) for link in (_FAST_LINK, _SLOW_LINK)
        )
        expected, most = expected + (fast or 0), most + (0.18 if slow is None else max(slow, 0.05))
    return _Loss(expected, least, most)


def _network_loss(point: pd.Series, gpus: float, link: float) -> float | None:
    """A ring moves the gradients twice. The backward pass, about two thirds of compute, hides that much of it."""
    needed = [point.get(name) for name in ("gradient_mib", "compute_ms", "step_ms")]
    if any(pd.isna(value) for value in needed):
        return None
    gradient_mib, compute_ms, step_ms = needed
    share = point["gpus"] / gpus
    exposed_ms = max(0.0, 2000 * gradient_mib * 2**20 / link - compute_ms * share * 2 / 3)
    return math.log1p(exposed_ms / (step_ms * share))
