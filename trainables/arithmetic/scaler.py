"""Scales the loss under fp16, within the backward pass alone. The script only ever sees true gradients."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import batches, graph
from scalesweep.trainables.training.training import Training

_AXIS = "precision"
_FIRST, _MOST, _PATIENCE = 2.0**12, 2.0**24, 200  # the last: sound passes after which the scale doubles
_GRAD = inspect.signature(torch.autograd.grad)


class Scaler:
    def __init__(self, training: Training, patches: Patches) -> None:
        self._training, self._scale, self._sound = training, _FIRST, 0
        self.is_needed = True  # or the script has a scaler of its own
        self._is_watched = False  # the script has asked for the gradient of an activation
        patches.add(training.steps.around_backward, self._backward)
        patches.add(training.steps.around_grad, self._grad)

        @patches.around(torch.amp.GradScaler, "scale")
        def scale(original: Function, scaler: Any, outputs: Any) -> Any:
            self.is_needed &= not scaler._enabled
            return original(scaler, outputs)

        def watch(original: Function, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                self._is_watched = True
            return original(*args, **kwargs)

        for name in ("register_hook", "retain_grad"):
            patches.around(torch.Tensor, name)(watch)

    def scale(self, overflowed: bool = False) -> float:
        self._scale /= 4 if overflowed else 1
        return self._scale if self.is_needed else 1.0

    def _refuse(self, why: str) -> None:
        for model in self._training.models.all:
            model.refuse(_AXIS, why)

    def _is_hooked(self, losses: Any) -> bool:
        nodes = list(graph.nodes(losses))
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        return (
            self._is_watched
            or any(leaf._backward_hooks or leaf._post_accumulate_grad_hooks for leaf in leaves)
            or any(node.name() == "BackwardHookFunctionBackward" for node in nodes)
        )

    def _backward(self, inner: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self.is_needed or _AXIS not in self._training.tally.acting:
            inner(tensors, *args, **kwargs)
        elif self._is_hooked(batches.tensors(tensors)):
            inner(tensors, *args, **kwargs)
            self._refuse("the script's hooks on gradients would see them scaled")
        else:
            self._training.overflows.append(self._scaled_backward(inner, tensors, *args, **kwargs))
            if self._scale < 1 and self._training.guarded:
                self._refuse("the gradients overflowed, even unscaled")

    def _grad(self, inner: Function, *args: Any, **kwargs: Any) -> Any:
        """No step can be skipped here, so the scale is lowered until the gradients are finite."""
        if not self.is_needed or _AXIS not in self._training.tally.acting:
            return inner(*args, **kwargs)
        arguments = _GRAD.bind(*args, **kwargs).arguments
        if isinstance(arguments["inputs"], Iterator):  # such as `model.parameters()`, which a second try needs again
            arguments["inputs"] = list(arguments["inputs"])
        scale = 1.0 if self._is_hooked(batches.tensors(arguments["outputs"])) else self._scale
        while True:
            outputs = batches.map_leaves(lambda each, by=scale: each * by, arguments["outputs"])  # type: ignore[misc]
            found = inner(**arguments | {"outputs": outputs, "retain_graph": True})
            if scale <= 1 or all(each.to_dense().isfinite().all() for each in batches.tensors(found)):
                break
            scale /= 4
        self._refuse("the script takes gradients itself, with `autograd.grad`")
        return batches.map_leaves(lambda each: None if each is None else each / scale, found)

    def _scaled_backward(self, inner: Function, tensors: Any, *args: Any, **kwargs: Any) -> bool:
        """Returns whether it overflowed. The step then has zeros for gradients, much as GradScaler skips it."""
        leaves, scale = graph.leaves(batches.tensors(tensors)), self._scale
        for leaf in leaves:
            if leaf.grad is not None:  # it goes on accumulating, and DDP exchanges the sum
                leaf.grad.mul_(scale)
        inner(batches.map_leaves(lambda loss: loss * scale, tensors), *args, **kwargs)
        gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
        if not gradients:
            return False
        with torch.no_grad():
            torch._foreach_mul_(gradients, 1 / scale)
            norms = torch._foreach_norm([each._values() if each.is_sparse else each for each in gradients])
            overflowed = not torch.stack([each.to(norms[0].device) for each in norms]).isfinite().all()
            if overflowed:
                torch._foreach_zero_(gradients)
        self._sound = 0 if overflowed else self._sound + 1
        if not overflowed and self._sound % _PATIENCE == 0:
            self._scale = min(_MOST, 2 * scale)
        self.scale(overflowed)
        return overflowed
