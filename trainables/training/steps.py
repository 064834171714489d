"""Sees the backward passes, and knows when a step has ended."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import graph

_SUCCESSION = 50  # steps of other optimizers after which the one being counted is taken to have retired


def _weights(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_quasi_newton(optimizer: Any) -> bool:
    return any("BFGS" in each.__name__ for each in type(optimizer).__mro__)


class Steps:
    """A step is one of the first optimizer to take any. Where no optimizer can be seen to, the weights show it.

    It keeps no optimizer or weight alive, since a script may drop one model to make room for the next.
    """

    def __init__(self) -> None:
        self.around_backward: list[Function] = []  # each is given the next, and the call; the first is innermost
        self.around_grad: list[Function] = []  # the same for `autograd.grad`, which is no part of a step's count
        self.on_step: list[Callable[[bool], None]] = []  # each is told whether a gradient scaler skipped it
        self.on_optimizer: list[Callable[[], None]] = []  # the script has made one
        self.on_update: list[Callable[[Any], None]] = []  # any optimizer has stepped
        self.on_succession: list[Callable[[], None]] = []  # another optimizer is counted from here on
        self.on_unseen: list[Callable[[], None]] = []  # the passes so far belonged to steps that were not seen
        self.has_loader: Callable[[], bool] = lambda: False
        self._next_alarm = 0
        self._alarms: dict[Callable[[], None], int] = {}
        self.count = 0
        self.backwards = self.last_backwards = 0  # in the step in progress, and in the one before
        self.has_begun = False  # with a backward pass
        self.is_in_backward = False
        self.is_scaling = False  # a gradient scaler is taking a step
        self.stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._weights: list[weakref.ref[torch.Tensor]] = []
        self._lead: Callable[[], Any] = lambda: None
        self._updates = self._other_steps = 0
        self._unseen = _UnseenUpdates()

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._optimizers)

    @property
    def weights(self) -> list[torch.Tensor]:
        """Of the optimizer that is counted, or else of the first loss."""
        return [weight for each in self._weights if (weight := each()) is not None]

    def after(self, steps: int, action: Callable[[], None]) -> None:
        """Calls it once, when so many more steps have ended."""
        self._alarms[action] = self.count + steps
        self._next_alarm = min(self._alarms.values())

    def _ring(self) -> None:
        due = [each for each, count in self._alarms.items() if count <= self.count]
        self._alarms = {each: count for each, count in self._alarms.items() if count > self.count}
        self._next_alarm = min(self._alarms.values(), default=0)
        for action in due:
            action()

    def surround(self, patches: Patches, context: Callable[[], AbstractContextManager[Any]]) -> Callable[[], None]:
        """Returns what a lever calls when it acts in Python. That step's backward passes then run inside the context.

        They may run a checkpointed part of the model again, which must be treated as it was the first time.
        """
        acted_in = -1

        def note() -> None:
            nonlocal acted_in
            acted_in = self.count

        def backward(inner: Function, *args: Any, **kwargs: Any) -> Any:
            if acted_in != self.count:
                return inner(*args, **kwargs)
            with context():
                return inner(*args, **kwargs)

        patches.add(self.around_backward, backward)
        patches.add(self.around_grad, backward)
        return note

    def first_weight(self) -> torch.Tensor | None:
        return self._weights[0]() if self._weights else None

    def watch(self, patches: Patches) -> None:
        untraced = torch._disable_dynamo(self._backward)
        patches.enter_context(register_optimizer_step_post_hook(self._after_update))

        @patches.around(torch.autograd, "backward")
        def backward(original: Function, *args: Any, **kwargs: Any) -> None:
            if is_dynamo_compiling():
                return untraced(original, *args, **kwargs)
            if self.is_in_backward:  # a checkpoint's own
                return original(*args, **kwargs)
            return self._backward(original, *args, **kwargs)

        @patches.around(torch.autograd, "grad")
        def grad(call: Function, *args: Any, **kwargs: Any) -> Any:
            if not (is_dynamo_compiling() or self.is_in_backward or torch.compiler.is_compiling()):
                for layer in self.around_grad:
                    call = functools.partial(layer, call)
            return call(*args, **kwargs)

        @patches.around(torch.optim.Optimizer, "__init__")
        def construct(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._optimizers.add(optimizer)
            for action in self.on_optimizer:
                action()

        @patches.around(torch.amp.GradScaler, "step")
        def scaled_step(original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not scaler._enabled:
                return original(scaler, optimizer, *args, **kwargs)
            before, self.is_scaling = self._updates, True
            try:
                result = original(scaler, optimizer, *args, **kwargs)
            finally:
                self.is_scaling = False
            if self._updates == before and hasattr(optimizer, "param_groups") and not self._unseen.period:
                self._stepped(optimizer, True)
            return result

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and not self.is_in_backward:
            self._stepped(optimizer, False)

    def _backward(self, call: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self.count < 2:
            self._study(tensors)
        for layer in self.around_backward:
            call = functools.partial(layer, call)
        self.is_in_backward = True
        try:
            call(tensors, *args, **kwargs)
        finally:
            self.is_in_backward = False
        self.backwards += 1
        if self.backwards == self._unseen.period:
            self._end(False)

    def _study(self, losses: Any) -> None:
        if not self.has_begun:
            self.has_begun, self._weights = True, list(map(weakref.ref, graph.weights(losses)))
        if self._lead() is None and not self._unseen.period:
            owned, weights = [weight for each in self.optimizers for weight in _weights(each)], self.weights
            if self._unseen.look(weights if len(owned) < len(weights) else owned):
                self.backwards = 0
                for action in self.on_unseen:
                    action()

    def _stepped(self, optimizer: Any, skipped: bool) -> None:
        self._updates += 1
        is_counted = optimizer is self._lead() or self._is_counted(optimizer)
        for action in self.on_update:
            action(optimizer)
        if is_counted and (self.backwards or not self.has_begun):  # or it was seen through a wrapper
            self._other_steps = 0
            self._end(skipped)

    def _end(self, skipped: bool) -> None:
        self.last_backwards, self.backwards, self.count = self.backwards, 0, self.count + 1
        for action in self.on_step:
            action(skipped)
        if self.count == self._next_alarm:
            self._ring()

    def _is_counted(self, optimizer: Any) -> bool:
        self.stepped.add(optimizer)
        if self._unseen.period and is_quasi_newton(optimizer) and not self.has_loader():
            return False  # one call of it is any number of updates
        if self._lead() is not None:
            weights = optimizer.param_groups[0]["params"]
            if weights and weights[0] is self.first_weight():  # frameworks wrap optimizers
                return True
            self._other_steps += 1
            if self._other_steps < _SUCCESSION + len(self._weights) * 10:
                return False
        if not (weights := _weights(optimizer)):
            return False
        self._lead, self._weights, self._unseen.period = weakref.ref(optimizer), list(map(weakref.ref, weights)), 0
        self.backwards = max(1, self.backwards)
        for action in self.on_succession:
            action()
        return True


class _UnseenUpdates:
    """Learns after how many backward passes the weights change: by hand, or in a compiled optimizer."""

    def __init__(self) -> None:
        self.period = 0
        self._copies: list[torch.Tensor] = []
        self._passes = self._updates = 0

    def look(self, weights: list[torch.Tensor]) -> bool:
        """Called before each backward pass. Returns whether the period has just become known."""
        local = [getattr(weight, "_local_tensor", weight).detach() for weight in weights[:: 1 + len(weights) // 8]]
        copies = [each.flatten()[-4096:].clone() for each in local if each.untyped_storage().size()]
        if not all(map(_same, copies, self._copies)):
            self._updates += 1
            self.period, self._passes = self._passes if self._updates > 1 else 0, 0
        self._copies = copies
        self._passes += 1
        return self.period > 0


def _same(now: torch.Tensor, before: torch.Tensor) -> bool:
    return now.shape == before.shape and torch.equal(now, before)
