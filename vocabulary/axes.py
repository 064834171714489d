"""Every axis of a sweep, declared once. Validation, columns, MLflow parameters and the docs' table come from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Settings = Mapping[str, Any]


def _has_loader(settings: Settings) -> bool:
    return settings.get("data") in ("loader", None)


def _has_workers(settings: Settings) -> bool:
    return _has_loader(settings) and settings.get("workers") != 0


def _has_peers(settings: Settings) -> bool:
    return settings.get("gpus") != 1


@dataclass(frozen=True)
class Axis:
    name: str
    kind: type
    default: Any
    meaning: str
    choices: tuple[str, ...] = ()
    minimum: int = 1
    matters: Callable[[Settings], bool] = lambda settings: True


PRECISIONS = ("default", "fp32", "tf32", "fp16", "bf16")
DEFAULT_BATCH_PER_GPU = 32

AXES = {
    axis.name: axis
    for axis in (
        Axis("gpus", int, 1, "GPUs that train together (CPU ranks on `--device cpu`)"),
        Axis("global_batch", int, None, "samples per optimizer step over all GPUs; held fixed, strong scaling"),
        Axis("batch_per_gpu", int, None, "samples per GPU and forward pass; held fixed, weak scaling"),
        Axis("cudnn_benchmark", bool, False, "`torch.backends.cudnn.benchmark`"),
        Axis("workers", int, 0, "loader workers per process", minimum=0, matters=_has_loader),
        Axis("precision", str, "default", "arithmetic; `default` is PyTorch's: TF32 in convolutions only", PRECISIONS),
        Axis("strategy", str, "ddp", "how GPUs share the work", ("ddp", "dp", "fsdp"), matters=_has_peers),
        Axis("data", str, "loader", "where batches come from", ("loader", "pinned", "device")),
        Axis("pin_memory", bool, False, "the loader pins its batches", matters=_has_loader),
        Axis("persistent_workers", bool, False, "workers outlive an epoch", matters=_has_workers),
        Axis("prefetch_factor", int, 2, "batches each worker prepares ahead", matters=_has_workers),
        Axis("channels_last", bool, False, "channels-last weights and inputs, 2D and 3D"),
        Axis("compile", bool, False, "`torch.compile`"),
        Axis("sync_batchnorm", bool, False, "batch statistics over all GPUs", matters=_has_peers),
        Axis("read_loss", bool, False, "a `loss.item()` every step"),
        Axis("accumulate", int, 1, "forward passes per optimizer step"),
        Axis("nodes", int, None, "machines one trial spans; by default as few as hold it"),
        Axis("accelerator", str, None, "Ray's accelerator type, such as `H100`"),
    )
}
BATCH_AXES = ("global_batch", "batch_per_gpu")
LOADER_AXES = ("workers", "persistent_workers", "prefetch_factor")
FEED_AXES = (*LOADER_AXES, "pin_memory", "data")
PARAM = "param_"


def spell(value: object) -> str:
    """A value as a sweep file spells it."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def label(settings: Settings) -> str:
    return " ".join(f"{name.removeprefix(PARAM)}={spell(value)}" for name, value in settings.items())
