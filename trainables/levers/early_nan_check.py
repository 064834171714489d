"""Hugging Face's Trainer asks whether each loss is NaN, and so waits for the backward pass, which it has just queued.

The loss is copied to the host ahead of that pass. If it is finite the copy answers, and the host goes on meanwhile.
"""

import math
import sys
from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training import batches
from scalesweep.trainables.training.training import Training

_MODULE = "transformers.trainer"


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


def install(training: Training, on: bool, patches: Patches) -> None:
    def step(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        copies: list[tuple[torch.Tensor, Any]] = []

        def backward(inner: Function, roots: Any, *args: Any, **kwargs: Any) -> None:
            """Its root is the loss, or a multiple of it."""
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
                training.tally.acting.add("early_nan_check")
        return loss

    if on:
        patches.after_import(_MODULE)(lambda module: patches.around(module.Trainer, "training_step")(step))


LEVER = Lever(Stage.OPTIMIZER, Promise.SAME, install, can_act=lambda _: _MODULE in sys.modules)
