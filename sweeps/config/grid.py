"""From axes to points."""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scalesweep.trainables.vocabulary.axes import (
    AXES,
    BATCH_AXES,
    DEFAULT_BATCH_PER_GPU,
    ENV,
    FEED_AXES,
    PARAM,
    Settings,
    label,
)
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.secrets import masked

MAX_TRIALS = 100_000
MAX = "max"  # a batch_per_gpu that is found by trying

Values = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Point:
    settings: Settings  # every axis, each parameter as param_<name>, and each variable as env_<name>
    scaling: str
    scripted: bool = False  # an axis left out is the script's own choice, which is not the same as the default

    @functools.cached_property
    def id(self) -> str:
        """Settings at their default are left out, so that a new axis does not rename stored points."""
        telling = {
            name: value
            for name, value in self.settings.items()
            if name not in AXES
            or (
                value not in (None, None if self.scripted else AXES[name].default) and AXES[name].matters(self.settings)
            )
        }
        return hashlib.sha256(json.dumps(telling, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def params(self) -> dict[str, Any]:
        return self._named(PARAM)

    @property
    def variables(self) -> dict[str, str | None]:
        return self._named(ENV)

    def _named(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in self.settings.items() if name.startswith(prefix)}

    @functools.cached_property
    def family(self) -> str:
        """The same for points that differ only in their batch."""
        return replace(self, settings={**self.settings, **dict.fromkeys(BATCH_AXES)}).id

    def with_batch(self, batch_per_gpu: int) -> "Point":
        return replace(self, settings={**self.settings, **_batches(self.settings, "batch_per_gpu", batch_per_gpu)})

    def changed(self, settings: Settings) -> "Point":
        point = replace(self, settings={**self.settings, **settings})
        point = point.with_batch(settings["batch_per_gpu"]) if "batch_per_gpu" in settings else point
        idle = [] if self.scripted else [name for name in FEED_AXES if not AXES[name].matters(point.settings)]
        return replace(point, settings={**point.settings, **{name: AXES[name].default for name in idle}})

    def label(self, names: Sequence[str]) -> str:
        return label({name: masked(name, self.settings[name]) for name in names}) or "the only point"

    def conflict(self, device: str | None = None) -> str | None:
        """Why these settings cannot work together, on any cluster."""
        s = self.settings
        nodes = s["nodes"] or 1
        if s["global_batch"] and not s["batch_per_gpu"]:
            parts = f"{s['gpus']} GPUs" + (f" and {s['accumulate']} passes" if (s["accumulate"] or 1) > 1 else "")
            return f"A global batch of {s['global_batch']} does not divide over {parts}. Use a multiple."
        if s["gpus"] % nodes:
            return f"gpus={s['gpus']} does not divide over nodes={nodes}. Use a multiple."
        in_use = (axis for axis in AXES.values() if s[axis.name] and axis.matters(s))
        return next(filter(None, (axis.conflict(s, device) for axis in in_use)), None)


def _batches(settings: Settings, held: str, size: Any) -> dict[str, Any]:
    passes = settings["gpus"] * (settings["accumulate"] or 1)
    if size in (None, MAX):
        return {"global_batch": None, "batch_per_gpu": size}
    if held == "batch_per_gpu":
        return {"global_batch": size * passes, "batch_per_gpu": size}
    return {"global_batch": size, "batch_per_gpu": None if size % passes else size // passes}


def expand(
    axes: Values, others: Sequence[Sequence[Settings]], exclude: Sequence[Values], repeats: int, leave_open: bool
) -> list[Point]:
    """The points in the file's order. With `leave_open`, an axis that is not given is None instead of its default.

    Each of `others` is one more dimension: the choices for a parameter, or for one or several variables.
    """
    defaults = {name: None if leave_open and name != "gpus" else axis.default for name, axis in AXES.items()}
    batches = [(held, size) for held in axes if held in BATCH_AXES for size in axes[held]]
    batches = batches or [("batch_per_gpu", None if leave_open else DEFAULT_BATCH_PER_GPU)]
    lists = [[{name: value} for value in values] for name, values in axes.items() if name not in BATCH_AXES]
    dimensions: list[Sequence[Any]] = [batches, *lists, *others]
    if (count := repeats * math.prod(map(len, dimensions))) > MAX_TRIALS:
        raise InputError(
            f"grid: it has {count:,} trials, and the limit is {MAX_TRIALS:,}. Sweep fewer values at a time."
        )

    points: dict[str, Point] = {}
    for (held, size), *choices in itertools.product(*dimensions):
        settings = defaults | {name: value for choice in choices for name, value in choice.items()}
        settings |= _batches(settings, held, size)
        if any(all(settings[name] in listed for name, listed in rule.items()) for rule in exclude):
            continue
        # A strategy on one GPU keeps its name, so that it heads its own series. Idle loader settings do not.
        idle = [name for name in AXES if not AXES[name].matters({**settings, "gpus": 2})]
        settings |= {name: defaults[name] for name in idle}
        point = Point(settings, "strong" if held == "global_batch" else "weak", leave_open)
        known = points.setdefault(point.id, point)
        if known.scaling != point.scaling:
            points[point.id] = replace(known, scaling="both")
    if not points:
        raise InputError("exclude: it leaves no point to run. Remove a rule.")
    return list(points.values())


def shown(points: Sequence[Point]) -> list[str]:
    """The swept settings, less a batch size that only follows from the other."""
    follows = {"strong": "batch_per_gpu", "weak": "global_batch"}.get("".join({point.scaling for point in points}))
    return [name for name in swept(points) if name != follows]


def swept(points: Sequence[Point]) -> list[str]:
    """The settings that differ between the points."""
    differing = [name for name, first in points[0].settings.items() if any(p.settings[name] != first for p in points)]
    sought = points[0].settings["batch_per_gpu"] == MAX and "batch_per_gpu" not in differing
    return [*differing, "batch_per_gpu"] if sought else differing
