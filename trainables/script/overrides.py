"""Applies a point's settings to a script from outside, and checks what was really in effect."""

import inspect
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from scalesweep.trainables import precision
from scalesweep.trainables.job import Invalid, Job, Unsupported
from scalesweep.trainables.script import start
from scalesweep.trainables.script.patching import around

LOADER_ARGUMENTS = {
    "workers": "num_workers",
    "pin_memory": "pin_memory",
    "persistent_workers": "persistent_workers",
    "prefetch_factor": "prefetch_factor",
}
_TF32_SETTERS = (
    "_set_cudnn_allow_tf32",
    "_set_cublas_allow_tf32",
    "_set_float32_matmul_precision",
    "_set_fp32_precision_setter",
)


def _outside(job: Job, axis: str) -> Any:
    return None if axis in job.passed else job.settings[axis]


def apply(job: Job) -> None:
    if (benchmark := _outside(job, "cudnn_benchmark")) is not None:
        torch.backends.cudnn.benchmark = benchmark
        _freeze("benchmark", "_set_cudnn_benchmark")
    if job.settings["precision"] in ("fp32", "tf32"):  # with a placeholder too: few scripts' fp32 turns TF32 off
        precision.set_tf32(job.settings["precision"])
        _freeze("allow_tf32", *_TF32_SETTERS)

    forced = {name: value for axis, name in LOADER_ARGUMENTS.items() if (value := _outside(job, axis)) is not None}
    if forced or _outside(job, "batch_per_gpu"):
        signature = inspect.signature(DataLoader.__init__)

        @around(DataLoader, "__init__")
        def construct(original: Any, *args: Any, **kwargs: Any) -> None:
            original(**_loader_arguments(job, signature.bind(*args, **kwargs).arguments | forced))


def _freeze(cudnn_property: str, *setters: str) -> None:
    """Makes the script's own assignments do nothing."""
    vars(type(torch.backends.cudnn))[cudnn_property].setter = lambda *_: None
    for setter in setters:
        setattr(torch._C, setter, lambda *_: None)


def _loader_arguments(job: Job, arguments: dict[str, Any]) -> dict[str, Any]:
    if not arguments.get("num_workers"):
        arguments |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
        arguments["timeout"] = 0
    if size := _outside(job, "batch_per_gpu"):
        if job.mode == start.ONE_PROCESS or job.settings["strategy"] == "dp":
            size *= job.settings["gpus"]
        if type(sampler := arguments.get("batch_sampler")) is BatchSampler:
            sampler.batch_size = size
        elif sampler is None and arguments.get("batch_size", 1) is not None:
            arguments["batch_size"] = size
    return arguments


def in_effect(loader: DataLoader[Any] | None, half: torch.dtype | None) -> dict[str, Any]:
    """By axis. `half` is the 16-bit type that autocast or the weights had, if any."""
    tf32 = precision.uses_tf32()
    names: dict[Any, str] = {dtype: name for name, dtype in precision.AUTOCAST.items()}
    names |= {(False, False): "fp32", (True, True): "tf32"}
    found = {"cudnn_benchmark": torch.backends.cudnn.benchmark, "precision": names.get(half or tf32, "default")}
    if loader is not None:
        found |= {axis: getattr(loader, name) for axis, name in LOADER_ARGUMENTS.items()}
        found |= {axis: bool(found[axis]) for axis in ("pin_memory", "persistent_workers")}
    return found


def verify(job: Job, found: dict[str, Any]) -> None:
    """A row must never carry a setting that the script did not run with."""
    if "workers" not in found:
        for axis in (*LOADER_ARGUMENTS, "batch_per_gpu"):
            if axis in job.swept and axis not in job.passed:
                raise Invalid(
                    f"grid.{axis} cannot reach a script that has no DataLoader. Pass {{{axis}}} in `command`."
                )
    idle = ("persistent_workers", "prefetch_factor") if found.get("workers") == 0 else ()
    for axis, actual in found.items():
        asked = job.settings[axis]
        if asked in (None, "default", actual) or axis in (*idle, "global_batch", "accumulate"):
            continue
        if axis == "batch_per_gpu" and found["global_batch"] == job.settings["global_batch"]:
            continue
        fix = "Check that the script honours its argument" if axis in job.passed else f"Pass {{{axis}}} in `command`"
        raise Unsupported(f"The point has {axis}={asked}, but the script ran with {actual}. {fix}.")
