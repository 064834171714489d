"""Links from measured steps, and steps from links, for those who have timings but no sweep."""

import os
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.special import stdtrit

from scalesweep.analysis.scale.links import MIB, Links, resolve
from scalesweep.analysis.scale.step import Estimate, Step, estimate, parts, usual_buckets
from scalesweep.trainables.vocabulary.errors import InputError

# What is believed before any step is seen, and how firmly: log bandwidth, crowding and sharing.
_WITHIN = np.array([np.log(5e9), 0.02, 0]), np.array([1.5, 0.003, 1e-3])
_BETWEEN = np.array([np.log(1e9), 0.02, 0]), np.array([3, 0.003, 0.5])
_SPREAD, _STEP_NOISE = 0.3, 0.05  # the first: of a placement, or a size of gradients, about the rule
_DOUBT, _WIDER = 1.25, (1, 1.25, 1.5, 2, 3, 4)


def _checked(frame: pd.DataFrame, *more: str) -> pd.DataFrame:
    columns = ["gpus", "nodes", "compute_s", "gradient_mib", *more]
    if missing := [name for name in columns if name not in frame]:
        raise InputError(f"The frame lacks the column {missing[0]}. It needs {', '.join(columns)}.")
    numbers = frame[columns].apply(pd.to_numeric, errors="coerce").astype(float)
    for name, values in numbers.items():
        least = values >= 0 if name == "gradient_mib" else values > 0
        if not (least & np.isfinite(values)).all():
            raise InputError(f"The column {name} must hold positive numbers. Fix or drop the other rows.")
    if (numbers[["gpus", "nodes"]] % 1).any(axis=None) or (numbers["gpus"] < numbers["nodes"]).any():
        raise InputError("gpus and nodes must be whole numbers, and gpus the total over all nodes.")
    return numbers


def _step(row: Any) -> Step:
    return Step(row.compute_s, usual_buckets(row.gradient_mib * MIB, row.compute_s))


def fit_links(frame: pd.DataFrame) -> Links:
    """The links that explain measured data-parallel steps.

    Args:
        frame: `gpus`, `nodes`, `gradient_mib`, `compute_s` (the step on one GPU at this batch) and `step_s`.
    """
    rows = _checked(frame, "step_s").query("gpus > 1")
    if rows.empty:
        raise InputError("No row has more than one GPU, so there is no link to fit. Add some, or use a cited link.")
    links = resolve(None)
    for place, own in rows.groupby(np.where(rows["nodes"] > 1, "between", "within")):
        links = _fit(links, str(place), own)
    return links


def _fit(links: Links, place: str, rows: pd.DataFrame) -> Links:
    """Robust least squares, in which each model counts alike, and each placement may depart from the ring's rule.

    So may each size of gradients on a network, since a cloud may let short bursts through faster than long ones.
    """
    cases = [(_step(row), int(row.gpus), int(row.nodes)) for row in rows.itertuples()]
    placements = sorted({f"{gpus}/{nodes}" for _, gpus, nodes in cases})
    sizes = sorted(set(rows["gradient_mib"]) - {0}) if place == "between" else []
    believed, spread = _BETWEEN if place == "between" else _WITHIN
    believed = np.concatenate([believed, np.zeros(len(placements) + len(sizes))])
    spread = np.concatenate([spread, np.full(len(placements) + len(sizes), _SPREAD)])
    counts = rows.groupby("gradient_mib")["gpus"].transform("size").to_numpy()
    weights, truth = counts.mean() / counts / _STEP_NOISE, rows["step_s"].to_numpy()

    def build(values: np.ndarray, doubt: float = _DOUBT) -> Links:
        rate, _, _, *factors = np.exp(values).tolist()
        figures = {"name": "fitted", "bytes_per_s": {MIB: rate}, "doubt": doubt}
        figures |= {"crowding": float(values[1]), "sharing": float(values[2])}
        figures["slowing"] = dict(zip(sizes, factors[len(placements) :], strict=True))
        own = links.placements | dict(zip(placements, factors, strict=False))
        return links.model_copy(update={place: getattr(links, place).model_copy(update=figures), "placements": own})

    def misfit(values: np.ndarray) -> np.ndarray:
        trial = build(values)
        seconds = [sum(parts(step, trial, gpus, nodes, np.inf).values()) for step, gpus, nodes in cases]
        return np.concatenate([weights * np.log(seconds / truth), (values - believed) / spread])

    # While an exchange is hidden, a step says little of its speed. So start where none is, and also where all may be.
    starts = [believed - np.eye(len(believed))[0] * shift for shift in (0, 2)]
    fits = [least_squares(misfit, start, loss="soft_l1", x_scale=spread) for start in starts]
    values = min(fits, key=lambda fit: fit.cost).x
    # A new model differs from these as they do from each other, and the fewer they are, the less that is known.
    own = values[len(values) - len(sizes) :]
    unseen = stdtrit(len(own) - 1, 0.95) * own.std(ddof=1) * np.sqrt(1 + 1 / len(own)) if len(own) > 1 else 0
    unseen = min(unseen, np.log(getattr(links, place).doubt))
    for power in _WIDER:
        fitted = build(values, _DOUBT**power)
        found = np.array([estimate(step, fitted, gpus, nodes)[1:3] for step, gpus, nodes in cases])
        if np.mean((found[:, 0] <= truth) & (truth <= found[:, 1])) >= 0.9:
            break
    else:
        power = 1  # what is left is no doubt of the link
    return build(values, float(np.exp(np.hypot(power * np.log(_DOUBT), unseen))))


def predict_steps(frame: pd.DataFrame, links: Links | str | os.PathLike[str]) -> pd.DataFrame:
    """The frame with a predicted `step_s`, and its 90% interval in `step_s_low` and `step_s_high`.

    Args:
        frame: `gpus`, `nodes`, `gradient_mib`, and `compute_s`, the step on one GPU at this batch.
        links: from `fit_links`, or what `--links` takes.
    """
    known = resolve(links)
    rows = [estimate(_step(row), known, int(row.gpus), int(row.nodes)) for row in _checked(frame).itertuples()]
    found = pd.DataFrame(rows, columns=list(Estimate._fields)).set_axis(frame.index)
    return frame.assign(step_s=found["seconds"], step_s_low=found["low"], step_s_high=found["high"])
