"""What `tune` may change: all that leaves the training as it is, less what a sweep file pins or forbids."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from scalesweep.sweeps.config.grid import MAX, Point
from scalesweep.trainables.vocabulary.axes import AXES, FEED_AXES
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.secrets import masked

if TYPE_CHECKING:
    from scalesweep.sweeps.config.spec import Sweep

# The word of --allow that each axis needs.
ALTERING = {
    "batch_per_gpu": "batch",
    "group_by_length": "length",
    "compress_gradients": "compression",
    "pixel_levels": "pixels",
}
CAUTIONS = {
    "batch": "A larger batch changes what is learned, and may need another learning rate. No short trial can show "
    "whether it converges as well.",
    "length": "Grouping by length changes which samples share a batch. Its effect on convergence was not measured.",
    "compression": "Gradients are rounded to bf16 for the exchange. Its effect on convergence was not measured.",
    "pixels": "The card's decoder gives other pixels than Pillow. Its effect on convergence was not measured.",
    "order": "The batches differ from the script's own. No sample came twice, but workers may repeat the numbers of "
    "a random generator that the dataset holds.",
}
LEVERS = (
    *(name for name in FEED_AXES if name != "data"),
    *("precision", "channels_last", "cudnn_benchmark", "fused_optimizer", "cuda_graphs", "compile", "threads"),
    *("pad_lengths", "cudnn_attention", "batched_fetch", "gc_freeze", "detect_anomaly", "deterministic"),
    *("gpu_images", "background_saves", "run_ahead"),
    *("no_sync", "static_graph", "bucket_mib", "bucket_views"),
    *ALTERING,
)
BUDGET_SECONDS = 300
_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def seconds(budget: str | float) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|)", str(budget).strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"--budget {budget}: that is no length of time. Write 90s, 5m or 1h.")
    return float(match[1]) * _UNITS[match[2]]


def for_tuning(sweep: Sweep) -> Sweep:
    """The sweep's first point is the script as it is. Any others may differ from it only in levers."""
    first = sweep.points[0].settings
    for name in dict.fromkeys(name for point in sweep.points for name in first if point.settings[name] != first[name]):
        if name == "global_batch" and name not in sweep.given:
            continue
        key = f"{sweep.source}: " + (f"grid.{name}" if name in AXES else name.replace("param_", "params.", 1))
        if name not in LEVERS or name in sweep.forbid:
            raise InputError(f"{key}: `tune` does not choose this. Give one value, or compare them with `run`.")
        if name in ALTERING and ALTERING[name] not in sweep.allow:
            raise InputError(f"{key}: it changes what is learned. Give one value, or pass --allow {ALTERING[name]}.")
    if MAX in sweep.given.get("batch_per_gpu", ()):
        raise InputError(f"{sweep.source}: grid.batch_per_gpu: `tune` needs a number. For more, pass --allow batch.")
    return replace(sweep, tunes=True, points=sweep.points[:1], budget_seconds=sweep.budget_seconds or BUDGET_SECONDS)


def pinned(base: Point) -> dict[str, Any]:
    """Secrets are left out: `apply` takes them from its own command and environment."""
    return {name: value for name, value in base.settings.items() if value is not None and masked(name, value) == value}


def listed(sweep: Sweep) -> list[dict[str, Any]]:
    """An axis that is given several values may take those, and no others."""
    return [{name: value} for name, values in sweep.given.items() for value in values[1:]]


def permitted(sweep: Sweep, settings: dict[str, Any]) -> dict[str, Any]:
    """What may be tried of these. Without the first, which is the lever, nothing."""

    def is_free(name: str) -> bool:
        if name in sweep.forbid or (name == "cache_images" and "cache" in sweep.forbid) or name not in LEVERS:
            return False
        if name in ALTERING:
            return ALTERING[name] in sweep.allow and len(sweep.given.get(name, ())) <= 1
        return name not in sweep.given

    return {name: value for name, value in settings.items() if is_free(name)} if is_free(next(iter(settings))) else {}
