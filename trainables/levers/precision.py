"""Makes a precision mean what it says: TF32 on or off, or autocast around each model."""

import contextlib
from typing import Any

import torch

from scalesweep.trainables import batches
from scalesweep.trainables.attach.models import Model
from scalesweep.trainables.attach.patching import Function, around
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.scaler import Scaler
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit, Unsupported

AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TF32_SETTERS = (
    "_set_cudnn_allow_tf32",
    "_set_cublas_allow_tf32",
    "_set_float32_matmul_precision",
    "_set_fp32_precision_setter",
)
_PASTE = """\
def in_half_precision(forward):
    from torch.utils._pytree import tree_map_only
    half = torch.autocast("{device}", {dtype}, cache_enabled=False)(forward)
    widen = lambda x: x.float() if x.dtype == {dtype} else x
    return lambda *args, **kwargs: tree_map_only(torch.Tensor, widen, half(*args, **kwargs))"""
_PASTE_SCALER = """\
scaler.scale(loss).backward()
scaler.unscale_(optimizer)  # before any clipping
scaler.step(optimizer)  # in place of optimizer.step()
scaler.update()"""


def autocast(precision: str | None, device_type: str) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device_type, AUTOCAST[precision]) if precision in AUTOCAST else contextlib.nullcontext()


def uses_tf32() -> tuple[bool, bool]:
    """In convolutions, and in matmuls."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if convolution := getattr(cudnn, "conv", None):
        return convolution.fp32_precision == "tf32", matmul.fp32_precision == "tf32"
    return cudnn.allow_tf32, matmul.allow_tf32  # before torch 2.9


def watch(run: Run) -> None:
    """With a placeholder too, since few scripts' fp32 turns off the TF32 that PyTorch's convolutions use."""
    precision = run.job.settings["precision"]
    run.models.on_new.append(lambda model: _require(run, precision, model.device))
    if precision in ("fp32", "tf32"):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        vars(type(torch.backends.cudnn))["allow_tf32"].setter = lambda *_: None
        for setter in _TF32_SETTERS:
            setattr(torch._C, setter, lambda *_: None)


def _require(run: Run, precision: str | None, device: torch.device) -> None:
    if device.type == "cuda" and precision in ("tf32", "bf16") and torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        run.abort(Unsupported(f"{name} has no {precision}: that needs compute capability 8.0. Use fp16 or fp32."))


def apply(run: Run, precision: str) -> None:
    dtype, device_type = AUTOCAST.get(precision), run.job.device
    if run.job.command:
        _overrule_autocast(device_type, dtype)
    if dtype:
        run.models.on_last.insert(0, lambda model: _cast(model, dtype))  # outside what is compiled or captured
    if precision == "fp16":
        Scaler(run.steps, device_type)
        return

    @around(torch.amp.GradScaler, "__init__")
    def without_scaling(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        scaler._enabled = False


def _overrule_autocast(device_type: str, dtype: torch.dtype | None) -> None:
    """The script's own regions take the point's precision. Those where it turns autocast off stay so."""

    @around(torch.autocast, "__init__")
    def construct(original: Function, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if context._enabled and context.device == device_type and context.fast_dtype.itemsize == 2:
            context._enabled, context.fast_dtype = dtype is not None, dtype or context.fast_dtype


def _cast(model: Model, dtype: torch.dtype) -> None:
    plain, device_type = model.call, model.device.type

    def widen(leaf: Any) -> Any:
        return leaf.float() if isinstance(leaf, torch.Tensor) and leaf.dtype is dtype else leaf

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(device_type):
            return plain(*args, **kwargs)
        with torch.autocast(device_type, dtype):
            output = plain(*args, **kwargs)
        return batches.map_leaves(widen, output)  # BCELoss and `.numpy()` refuse half precision

    if all(weight.dtype is torch.float32 for weight in model.module.parameters()):
        model.call, model.autocast = call, dtype


def observe(run: Run) -> str:
    dtypes = run.steps.dtypes | {model.autocast for model in run.models.trained() if model.is_opaque}
    halves = [name for name, dtype in AUTOCAST.items() if dtype in dtypes]
    asked = run.job.asked("precision")
    if asked == "fp16" and "precision" not in run.job.passed and not run.steps.scaled_steps and "fp16" in halves:
        raise Unsupported("A gradient scaler cannot reach this script's optimizer. Use bf16, or pass {precision}.")
    if halves:
        return asked if asked in halves else halves[0]
    return {(False, False): "fp32", (True, True): "tf32"}.get(uses_tf32(), "default")


def paste(run: Run, sites: Sites, precision: str) -> list[Edit]:
    if precision not in AUTOCAST:
        switches = "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32"
        return sites.before_training(f"{switches} = {precision == 'tf32'}")
    edits, helper = [], _PASTE.format(device=run.job.device, dtype=AUTOCAST[precision])
    for model, name in sites.models():
        edits += sites.replacing_forward(model, name, helper, f"{name}.forward = in_half_precision({name}.forward)")
    if precision == "fp16":
        edits += sites.before_training(f'scaler = torch.amp.GradScaler("{run.job.device}")')
        edits += sites.at_backward(_PASTE_SCALER)
    return edits
