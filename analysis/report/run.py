"""The whole run in words: its time, its cost, and what they count."""

import math
from typing import Any

from scalesweep.analysis.record.store import Manifest
from scalesweep.analysis.report import digits
from scalesweep.analysis.stats import runs

UNKNOWN = "Give --epochs or --steps for the whole run."


def spent(seconds: float, point: Any, manifest: Manifest) -> str:
    price = manifest.price_per_gpu_hour
    cost = f" and {digits.money(seconds / 3600 * point['gpus'] * price)}" if price else ""
    return digits.duration(seconds) + cost


def extent(point: Any, manifest: Manifest) -> str:
    """How long the run is, who says so, and what is counted beside its steps."""
    steps = float(manifest.length.steps_of(point))
    epochs = steps / float(runs.epoch_steps(point))
    is_whole = math.isfinite(epochs) and epochs > 0.99 and abs(epochs - round(epochs)) < 0.01 * epochs
    length = f"{epochs:,.0f} epoch{'s' * (epochs > 1.5)}" if is_whole and not manifest.steps else f"{steps:,.0f} steps"
    return f"for {length}, by {manifest.length.source(point)}. {counted(point, 'the start')}"


def opening(seconds: float, point: Any, manifest: Manifest) -> dict[str, str]:
    """The answer's first line, where there is one time to give."""
    return {"Run": f"{spent(seconds, point, manifest)}, {extent(point, manifest)}"}


def counted(point: Any, *more: str) -> str:
    pauses = {name: point[column] for column, name in runs.PAUSES.items()}
    *others, last = ["the steps", *more, *(name for name, ms in pauses.items() if ms > 0)]
    unseen = "" if pauses["validation"] > 0 else " No validation was seen."
    return f"That counts {', '.join(others)}{' and ' * bool(others)}{last}.{unseen}"
