"""Twice in each step, Hugging Face's Trainer waits for all the kernels that it has queued, and the card then for it.

It asks whether the loss is NaN. A copy that was made ahead of the backward pass can answer that.
And Accelerate's loader moves the next batch. On a stream of its own, that waits for the copy alone.
"""

import functools
import math
import sys
from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training import batches
from scalesweep.trainables.training.reach import is_scalar
from scalesweep.trainables.training.training import Training

_AXIS = "run_ahead"
_TRAINER = "transformers.trainer"
_stream_on = functools.cache(torch.cuda.Stream)


class _Finite(torch.Tensor):
    """Any other use might change it, and so makes it a plain tensor again."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.isnan, torch.isinf):
            return torch.tensor(False, device="cpu")
        for each in batches.tensors((args, kwargs)):
            if type(each) is cls:
                each.__class__ = torch.Tensor  # type: ignore[assignment]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def _step(training: Training, original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    copies: list[tuple[torch.Tensor, Any]] = []

    def backward(inner: Function, roots: Any, *args: Any, **kwargs: Any) -> None:
        """The last one's root is the loss, or a multiple of it."""
        (root, *others) = batches.tensors(roots)
        copies.clear()
        if not others and type(root) is torch.Tensor and root.numel() == 1:
            copy = root.detach().to("cpu", non_blocking=root.is_cuda)
            copies.append((copy, root.is_cuda and torch.cuda.current_stream(root.device).record_event()))
        inner(roots, *args, **kwargs)

    with Patches() as meanwhile:
        if trainer.args.logging_nan_inf_filter:
            meanwhile.add(training.steps.around_backward, backward)
        loss = original(trainer, *args, **kwargs)
    for copy, arrived in copies:
        if arrived:
            arrived.synchronize()
        if type(loss) is torch.Tensor and not loss.dim() and math.isfinite(copy):
            loss.__class__ = _Finite
            training.tally.acting.add(_AXIS)
    return loss


def _is_on_the_host(leaf: Any) -> bool:
    return is_scalar(leaf) or (type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout is torch.strided)


def _send(training: Training, original: Function, batch: Any, device: Any, non_blocking: bool = False) -> Any:
    if non_blocking or torch.device(device).type != "cuda" or not all(map(_is_on_the_host, batches.leaves(batch))):
        return original(batch, device, non_blocking=non_blocking)
    own = torch.cuda.current_stream(device)
    with torch.cuda.stream(_stream_on(own.device)):
        moved = original(batch, device)
    for tensor in batches.tensors(moved):
        if tensor.is_cuda:
            tensor.record_stream(own)  # or the next batch might get its memory too soon
    training.tally.acting.add(_AXIS)
    return moved


def install(training: Training, on: bool, patches: Patches) -> None:
    if not on:
        return

    @patches.after_import(_TRAINER)
    def patch(module: Any) -> None:
        patches.around(module.Trainer, "training_step")(functools.partial(_step, training))
        if loading := sys.modules.get("accelerate.data_loader"):  # the Trainer can be imported without Accelerate
            patches.around(loading, "send_to_device")(functools.partial(_send, training))


LEVER = Lever(Stage.OPTIMIZER, Promise.SAME, install, can_act=lambda _: _TRAINER in sys.modules)
