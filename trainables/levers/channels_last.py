"""Convolutions in training calls get their images in the channels-last layout, which all later layers then keep.

Weights, gradients and optimizer state stay as the script made them, so its own edits and checkpoints are unaffected.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from scalesweep.trainables.hooks.patcher import Function, Patches, Swaps
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, standing
from scalesweep.trainables.training import batches
from scalesweep.trainables.training.model import Call, Layer, Model, Order
from scalesweep.trainables.training.snapshot import tensors_at
from scalesweep.trainables.training.training import Training

_AXIS = "channels_last"
_CONVOLUTIONS = ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d")


def _is_image(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dim() in batches.CHANNELS_LAST and leaf.layout is torch.strided


def _is_rearranged(tensor: Any) -> bool:
    if not _is_image(tensor) or tensor.is_contiguous():
        return False
    return bool(tensor.is_contiguous(memory_format=batches.CHANNELS_LAST[tensor.dim()]))


def _straighten(tensor: Any) -> Any:
    """Gives it the script's layout in place. A view of it is then a true view, through which a write arrives."""
    if _is_rearranged(tensor) and tensor._base is None:
        if type(tensor) is not torch.Tensor:  # the compiler's stand-in, which plans the memory itself
            return tensor.clone(memory_format=torch.contiguous_format)
        tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor


def _rearranging(original: Function) -> Function:
    def convolve(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        if input.dim() == weight.dim():  # or it is one image, not a batch
            input = input.to(memory_format=batches.CHANNELS_LAST[input.dim()])
        return original(input, weight, *args, **kwargs)

    return convolve


def _straightening(original: Function) -> Function:
    def reshape(input: Any, *args: Any, **kwargs: Any) -> Any:
        return original(input if is_dynamo_compiling() else _straighten(input), *args, **kwargs)

    return reshape


def _put_in(training: Training, patches: Patches) -> None:
    swaps = Swaps(
        [
            *((functional, name, _rearranging) for name in _CONVOLUTIONS),
            *((torch, name, _straightening) for name in ("flatten", "reshape")),
        ]
    )

    note_acting = training.steps.surround(patches, lambda: swaps)  # dropout's masks depend on the layout

    def call(model: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
        if (suits := model.notes.get(_AXIS)) is None:
            images = list(filter(_is_image, model.inner.parameters()))
            suits = model.notes[_AXIS] = bool(images) and not any(map(_is_rearranged, images))
        if not suits:
            return inner(module, args, kwargs)
        note_acting()
        with swaps:
            output = inner(module, args, kwargs)
        model.tally.acting.add(_AXIS)
        left = tensors_at(model.state.written or ()) if model.state else []  # as by a hook that collects features
        for tensor in (*batches.reachable_tensors(output), *left):
            _straighten(tensor)
        return output

    def reshaping(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = swaps.is_on and "memory_format" not in kwargs and not is_dynamo_compiling()
        return original(_straighten(tensor) if is_ours else tensor, *args, **kwargs)

    @patches.around(torch.Tensor, "view")
    def view(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Also outside the call, since a hook may have kept an activation."""
        try:
            return reshaping(original, tensor, *args, **kwargs)
        except (RuntimeError, ValueError):
            if is_dynamo_compiling() or not _is_rearranged(tensor):
                raise
        return original(_straighten(tensor), *args, **kwargs)

    for name in ("reshape", "flatten", "contiguous", "view_as", "ravel"):
        patches.around(torch.Tensor, name)(reshaping)
    patches.enter_context(training.models.layered(Layer(_AXIS, Order.LAYOUT, call, backward=lambda: swaps)))


def _take_out_scripts_own(training: Training, patches: Patches) -> None:
    def arrange(weight: torch.Tensor, layout: torch.memory_format) -> None:
        weight.data = weight.data.contiguous(memory_format=layout)

    def convert(model: Model) -> None:
        for weight in filter(_is_rearranged, model.inner.parameters()):
            arrange(weight, torch.contiguous_format)
            patches.callback(arrange, weight, batches.CHANNELS_LAST[weight.dim()])

    def call(model: Model, inner: Call, module: Any, *arguments: Any) -> Any:
        return inner(module, *batches.map_leaves(lambda x: x.contiguous() if _is_rearranged(x) else x, arguments))

    if not training.guarded:  # a real training's optimizer state would no longer match its weights
        patches.add(training.models.on_new, convert)
    patches.enter_context(training.models.layered(Layer(_AXIS, Order.LAYOUT, call)))
    standing(training, _AXIS, patches)


def install(training: Training, on: bool, patches: Patches) -> None:
    (_put_in if on else _take_out_scripts_own)(training, patches)


def can_act(training: Training) -> bool:
    return any(map(_is_image, training.all_weights()))


def observe(training: Training) -> bool | None:
    return any(map(_is_rearranged, training.all_weights())) if can_act(training) else None


LEVER = Lever(Stage.MODEL, Promise.ROUNDING, install, observe, can_act)
