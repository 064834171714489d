"""The arithmetic of each model's training calls and of their backward passes: TF32 on or off, or autocast.

Evaluation, export, the loss and the regions that turn autocast off keep the script's own.
"""

import contextlib
import functools
from typing import Any

import torch

from scalesweep.trainables.arithmetic import heads
from scalesweep.trainables.arithmetic.regions import Regions
from scalesweep.trainables.arithmetic.scaler import Scaler
from scalesweep.trainables.arithmetic.tf32 import Tf32
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, switch_in_calls
from scalesweep.trainables.training import batches, graph, rerun
from scalesweep.trainables.training.model import Call, Layer, Model, Order, has_ranks
from scalesweep.trainables.training.steps import is_quasi_newton
from scalesweep.trainables.training.training import Training

AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
_AXIS = "precision"
_WALK_EVERY = 64  # steps


def autocast(precision: str | None, device_type: str) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device_type, AUTOCAST[precision]) if precision in AUTOCAST else contextlib.nullcontext()


def lacking(precision: str | None, device: torch.device) -> str | None:
    if device.type == "cuda" and precision in ("tf32", "bf16") and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} has no {precision}: that needs compute capability 8.0"
    return None


def switch_tf32(training: Training, on: bool, patches: Patches) -> None:
    switch_in_calls(training, _AXIS, Order.PRECISION, functools.partial(Tf32, on), patches, 10 if on else None)


class _Half:
    def __init__(self, training: Training, dtype: torch.dtype, regions: Regions, patches: Patches) -> None:
        self._training, self._dtype, self._regions = training, dtype, regions
        self._heads = heads.Heads(training.device)
        self._scaler = scaler = Scaler(training, patches) if dtype is torch.float16 else None
        self._note_acting = training.steps.surround(patches, lambda: self._heads.swaps)
        mode = functools.partial(getattr, regions, "forbidding")
        bits, scale = (10, scaler.scale) if scaler else (7, None)
        layer = Layer(_AXIS, Order.PRECISION, self._call, bits, self._learn, lambda: self._heads.swaps, scale, mode)
        patches.enter_context(training.models.layered(layer))

    def _learn(self, model: Model, output: Any) -> None:
        weights, found = list(model.inner.parameters()), heads.last_weights(output)
        recurrent = [
            own for each in model.inner.modules() if isinstance(each, torch.nn.RNNBase) for own in each.parameters()
        ]
        if any(weight.is_floating_point() and weight.dtype is not torch.float32 for weight in weights):
            model.refuse(_AXIS, "the model's weights are not in float32")
        elif self._scaler and self._scaler.is_needed and has_ranks() and self._training.guarded:
            model.refuse(_AXIS, "ranks would scale their gradients differently; give the script a GradScaler")
        elif {id(each) for each in weights if each.dim() > 1} <= set(map(id, (*found, *recurrent))):
            if self._training.guarded:
                model.refuse(_AXIS, "the model has only output and recurrent layers, which keep their precision")
            else:
                model.notes[_AXIS] = []
        elif list(map(id, found)) != list(map(id, model.notes.get(_AXIS, [None]))):
            model.notes[_AXIS] = found
            model.forget()

    def _call(self, model: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
        device_type = model.device.type
        is_scripts = torch.is_autocast_enabled(device_type)
        if is_scripts or self._regions.forbidding:
            if is_scripts and torch.get_autocast_dtype(device_type) is self._dtype:
                model.tally.acting.add(_AXIS)
            else:
                model.tally.aside(_AXIS, "the script sets the precision of some calls itself, with `torch.autocast`")
            return inner(module, args, kwargs)
        self._note_acting()
        is_known = _AXIS in model.notes or module is not model.inner
        if not is_known and any(each.dtype in (*heads.HALVES, torch.float64) for each in module.parameters()):
            model.refuse(_AXIS, "the model's weights are not in float32")
            return inner(module, args, kwargs)
        self._heads.weights, self._regions.is_inside = model.notes.get(_AXIS, []), True
        try:
            with rerun.casting(device_type, self._dtype), self._heads.swaps:
                output = (inner if is_known else model.plain)(module, args, kwargs)
        finally:
            self._regions.is_inside = False
        model.tally.acting.add(_AXIS)
        if not is_known:
            self._learn(model, output)
        if any(each.dtype is self._dtype for each in batches.reachable_tensors(output)):
            output = heads.widen_all(output)
        return output


class _Derivatives:
    """No audit sees how far rounding moves the derivative of an output, and a physics loss is made of those."""

    def __init__(self, training: Training) -> None:
        self._training, self._walked = training, -_WALK_EVERY

    def __call__(self, grad: Function, *args: Any, **kwargs: Any) -> Any:
        found, step = grad(*args, **kwargs), self._training.steps.count
        is_due = not 0 < step - self._walked < _WALK_EVERY and not self._training.models.is_inside
        if is_due and any(each.requires_grad for each in batches.tensors(found)):
            self._walked, trained = step, set(map(id, graph.leaves(batches.tensors(found))))
            models = self._training.models.all
            own = [each for each in models if not trained.isdisjoint(map(id, each.module.parameters()))]
            for model in own or models:  # one may have been lent its weights
                model.refuse(_AXIS, "the loss holds derivatives of the model, whose rounding cannot be checked")
        return found


def install(training: Training, precision: str, patches: Patches) -> None:
    must_resolve = training.guarded and precision != "fp32"

    def require(model: Model) -> None:
        if why := lacking(precision, model.device):
            model.refuse(_AXIS, why)
        elif must_resolve and any(map(is_quasi_newton, training.steps.optimizers)):
            model.refuse(_AXIS, "L-BFGS learns from the small differences between gradients, which rounding would hide")

    def require_of_all() -> None:
        for model in training.models.all:
            require(model)

    dtype, regions = AUTOCAST.get(precision), Regions()
    # No audit could tell one half precision from the script's other, so a real training's own stays.
    regions.watch(patches, training.device, dtype, overrules=not (dtype and training.guarded))
    if dtype:
        _Half(training, dtype, regions, patches)
    else:
        switch_tf32(training, precision == "tf32", patches)
    patches.add(training.models.on_new, require)
    patches.add(training.steps.on_optimizer, require_of_all)
    require_of_all()
    if must_resolve:
        patches.add(training.steps.around_grad, _Derivatives(training))
    if precision != "fp16" and not training.guarded:  # a real training's checkpoints need the script's scaler

        @patches.around(torch.amp.GradScaler, "__init__")
        def without_scaling(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
            original(scaler, *args, **kwargs)
            scaler._enabled = False


def observe(training: Training) -> str:
    """Outside any autocast."""
    return {(False, False): "fp32", (True, True): "tf32"}.get(rerun.tf32(), "default")


def can_act(training: Training) -> bool:
    return all(each.dtype is torch.float32 for each in training.all_weights() if each.is_floating_point())


LEVER = Lever(Stage.MODEL, Promise.ROUNDING, install, observe, can_act)
