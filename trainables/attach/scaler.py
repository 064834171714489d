"""A gradient scaler for a training that has none: it unscales before clipping, and skips a step that overflows."""

import functools
import types
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from scalesweep.trainables.attach.patching import Function, around
from scalesweep.trainables.attach.steps import Steps


class _ByHand:
    """Stands in for the optimizer of a script that updates its weights itself."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.param_groups = [{"params": weights}]


class Scaler:
    def __init__(self, steps: Steps, device_type: str) -> None:
        self._steps, self._device_type = steps, device_type
        self._theirs = False
        self._scaler: Any = None
        self._wrapped: set[Any] = set()
        self._unscaled: set[Any] = set()  # optimizers, until they step
        self._stale = False  # the scale is due for an update
        self._backward, steps.backward = steps.backward, self._scaled_backward

        @around(torch.amp.GradScaler, "scale")
        def scale(original: Function, scaler: Any, outputs: Any) -> Any:
            self._theirs |= scaler._enabled and scaler is not self._scaler
            return original(scaler, outputs)

        def clip(original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
            weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            if self._scaler and not is_dynamo_compiling():
                self._unscale_owners(weights)
            return original(weights, *args, **kwargs)

        for name in ("clip_grad_norm_", "clip_grad_value_"):
            around(torch.nn.utils, name)(clip)

    def _scaled_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if torch._C._current_graph_task_id() != -1:  # a checkpoint's own
            return self._backward(tensors, *args, **kwargs)
        if self._theirs:
            self._steps.scaled_steps += 1
            return self._backward(tensors, *args, **kwargs)
        self._scaler = self._scaler or torch.amp.GradScaler(self._device_type)
        for optimizer in self._steps.optimizers:
            if optimizer not in self._wrapped:
                self._wrap(optimizer)
        if self._stale:
            self._update()
        self._backward(self._scaler.scale(tensors), *args, **kwargs)
        if not self._steps.optimizers:
            self._unscale_by_hand()
        return None

    def _update(self) -> None:
        self._scaler.update()
        self._stale = False
        while self._unscaled:  # gradients that go on accumulating
            if gradients := _gradients(self._unscaled.pop()):
                torch._foreach_mul_(gradients, self._scaler._scale)

    def _unscale(self, optimizer: Any) -> None:
        self._scaler.unscale_(optimizer)
        self._unscaled.add(optimizer)
        self._stale = True

    def _unscale_owners(self, weights: list[torch.Tensor]) -> None:
        clipped, optimizers = set(map(id, weights)), self._steps.optimizers
        done: set[int] = set()  # one optimizer may wrap another
        for optimizer in optimizers:
            own = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            if own & clipped and not own & done and optimizer not in self._unscaled and _gradients(optimizer):
                self._unscale(optimizer)
            done |= own

    def _unscale_by_hand(self) -> None:
        self._unscale(optimizer := _ByHand(self._steps.weights))
        self._steps.scaled_steps += 1
        overflow: Any = sum(self._scaler._found_inf_per_device(optimizer).values())
        self._steps.overflows.append(overflow)
        if overflow:
            torch._foreach_zero_(_gradients(optimizer))

    def _wrap(self, optimizer: Any) -> None:
        plain = optimizer.step

        @functools.wraps(plain)
        def step(_: Any, closure: Any = None, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._steps.is_scaling:
                return plain(**kwargs) if closure is None else plain(closure, **kwargs)
            loss = closure and torch.enable_grad()(closure)()
            if self._stale and optimizer not in self._unscaled and self._has_stepped(optimizer):
                self._update()
            if _gradients(optimizer):
                self._steps.scaled_steps += 1
                self._scaler.step(optimizer, **kwargs)
                self._unscaled.discard(optimizer)
                self._stale = True
            return loss

        prime(optimizer)
        self._wrapped.add(optimizer)
        optimizer.step = types.MethodType(step, optimizer)

    def _has_stepped(self, optimizer: Any) -> bool:
        return bool(self._scaler._per_optimizer_states[id(optimizer)]["stage"].name == "STEPPED")


def prime(optimizer: Any) -> None:
    """Fused SGD leaves its momentum uninitialised if a scaler skips its first step."""
    for group in optimizer.param_groups:
        for weight in group["params"] if group.get("fused") and group.get("momentum") else ():
            if optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def _gradients(optimizer: Any) -> list[torch.Tensor]:
    return [weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
