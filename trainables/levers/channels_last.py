"""The memory format of each model's convolution weights, and of the images that it is given."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from scalesweep.trainables import batches
from scalesweep.trainables.attach.models import Model
from scalesweep.trainables.attach.patching import Function, after_import, around
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit


def _layout(tensor: torch.Tensor, on: bool = True) -> torch.memory_format:
    return batches.CHANNELS_LAST[tensor.dim()] if on else torch.contiguous_format


def _is_image(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dim() in batches.CHANNELS_LAST and leaf.layout is torch.strided


def apply(run: Run, on: bool) -> None:
    run.models.on_last.insert(0, lambda model: _convert(run, model, on))  # outside what is compiled or captured
    if on and run.job.command:
        _forgive_views()
        _save_contiguous()


def _convert(run: Run, model: Model, on: bool) -> None:
    def arrange(leaf: Any) -> Any:
        return leaf.contiguous(memory_format=_layout(leaf, on)) if _is_image(leaf) else leaf

    weights, plain = list(filter(_is_image, model.module.parameters())), model.call
    for weight in weights:
        weight.data = weight.data.to(memory_format=_layout(weight, on))
        for optimizer in run.steps.optimizers:  # a fused one needs the state that it has loaded in the same format
            if state := optimizer.state.get(weight):
                state.update(batches.map_leaves(arrange, state))
    if weights:
        model.call = lambda *args, **kwargs: plain(
            *batches.map_leaves(arrange, args), **batches.map_leaves(arrange, kwargs)
        )


def _forgive_views() -> None:
    """`x.view(n, -1)` cannot flatten a channels-last tensor. `reshape`, which can, is the edit a user would make."""
    plain = torch.Tensor.view

    def view(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        try:
            return plain(tensor, *args, **kwargs)
        except (RuntimeError, ValueError):
            if is_dynamo_compiling() or tensor.is_contiguous() or not args or isinstance(args[0], torch.dtype):
                raise
            return tensor.reshape(*args)

    torch.Tensor.view = view  # type: ignore[method-assign, assignment]


def _save_contiguous() -> None:
    """safetensors refuses any other format, and a fused optimizer cannot load state that differs from its weights'."""

    def plain(leaf: Any) -> Any:
        return leaf.contiguous() if _is_image(leaf) else leaf

    def save(original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return original(batches.map_leaves(plain, tensors), *args, **kwargs)

    after_import("safetensors.torch")(lambda module: around(module, "save_file")(save))
    around(torch.optim.Optimizer, "state_dict")(lambda original, self: batches.map_leaves(plain, original(self)))


def can_act(run: Run) -> bool:
    return any(map(_is_image, run.all_weights()))


def observe(run: Run) -> bool | None:
    images = list(filter(_is_image, run.all_weights()))
    if not images:
        return None if run.job.asked("channels_last") else False
    telling = [each for each in images if each.is_contiguous() != each.is_contiguous(memory_format=_layout(each))]
    if not telling:  # as of a 1x1 convolution, whose two formats differ in name alone
        return all(each.stride(1) == 1 for each in images) and bool(run.job.asked("channels_last"))
    return not any(each.is_contiguous() for each in telling)


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    edits = []
    for model, name in sites.models():
        if weight := list(filter(_is_image, model.module.parameters()))[:1]:
            hint = "  # and write `reshape` for any `view` that then fails" if on else ""
            edits += sites.before_training(f"{name}.to(memory_format={_layout(weight[0], on)}){hint}", model)
    return edits
