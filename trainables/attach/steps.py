"""Sees the backward passes, and knows when a step has ended."""

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, register_optimizer_step_post_hook

from scalesweep.trainables.attach import graph
from scalesweep.trainables.attach.ledger import Ledger
from scalesweep.trainables.attach.passes import Passes
from scalesweep.trainables.attach.patching import Function, around

_SUCCESSION = 50  # steps of other optimizers after which the one being counted is taken to have retired


class Steps:
    """A step is one of the first optimizer to take any. Where no optimizer can be seen to, the weights show it."""

    def __init__(self, passes: Passes, ledger: Ledger, on_step: Callable[[bool], None]) -> None:
        self.backward: Function = torch.autograd.backward  # levers replace it with a function that calls it
        self.on_first_backward: list[Callable[[], None]] = []
        self.on_succession: Callable[[], None] = lambda: None
        self.optimizers: list[torch.optim.Optimizer] = []
        self.stepped: set[torch.optim.Optimizer] = set()
        self.weights: list[torch.Tensor] = []  # of the optimizer that is counted, or else of the first loss
        self.dtypes: set[torch.dtype] = set()  # that the first forward passes computed in
        self.losses: deque[torch.Tensor] = deque(maxlen=8)
        self.overflows: deque[torch.Tensor] = deque(maxlen=64)  # a fused optimizer skips steps on the device
        self.first_backward: float | None = None
        self.backwards = self.last_backwards = 0  # in the step in progress, and in the one before
        self.is_compiled = False  # some of the first forward passes
        self.is_scaling = False  # a gradient scaler is taking a step
        self.scaled_steps = self.calls = 0
        self.cruised: list[float] = []  # the ends of steps that are in none of the counts yet
        self.may_have_missed = False  # a backward pass of the step in progress
        self.on_step = on_step
        self._passes, self._ledger = passes, ledger
        self._lead: Any = None
        self._inside = False
        self._other_steps = self._next_loss = 0
        self._unseen = _UnseenUpdates()

    def watch(self) -> None:
        plain = torch.autograd.backward
        untraced = torch._disable_dynamo(self._backward)

        @functools.wraps(plain)
        def backward(*args: Any, **kwargs: Any) -> None:
            if is_dynamo_compiling():
                return untraced(*args, **kwargs)
            if self._inside:  # a checkpoint's own
                return plain(*args, **kwargs)
            return self._backward(*args, **kwargs)

        self._watched = torch.autograd.backward = backward
        self._hook = register_optimizer_step_post_hook(self.after_step).id

        @around(torch.amp.GradScaler, "step")
        def scaled_step(original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not scaler._enabled:
                return original(scaler, optimizer, *args, **kwargs)
            before, self.is_scaling = self.calls + len(self.cruised), True
            try:
                result = original(scaler, optimizer, *args, **kwargs)
            finally:
                self.is_scaling = False
            is_skipped = self.calls + len(self.cruised) == before
            if is_skipped and hasattr(optimizer, "param_groups") and not self._unseen.period:
                self._stepped(optimizer, True)
            return result

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and not self._inside:
            self._stepped(optimizer, False)

    def take_out(self, after_step: Function) -> None:
        """Leaves only the levers' part of a backward pass, and another hook for the steps."""
        _global_optimizer_post_hooks[self._hook] = after_step
        if torch.autograd.backward is self._watched:
            torch.autograd.backward = self.backward

    def retire(self) -> None:
        self.take_out(self.after_step)
        del _global_optimizer_post_hooks[self._hook]

    def put_back(self) -> None:
        _global_optimizer_post_hooks[self._hook] = self.after_step
        if torch.autograd.backward is self.backward:
            torch.autograd.backward = self._watched

    def watch_optimizers(self) -> None:
        @around(torch.optim.Optimizer, "__init__")
        def construct(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.optimizers.append(optimizer)

    def _backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        passes = self._passes
        if passes.stretches:
            passes.settle()
        elif passes.fetched:
            passes.turn, passes.fetched = passes.turn + 1, False
        if passes.steps < 2:
            self._study(tensors)
        if passes.steps >= self._next_loss:
            self._next_loss, loss = passes.steps + 8, tensors[0] if type(tensors) is tuple else tensors
            if isinstance(loss, torch.Tensor) and not loss.ndim:
                self.losses.append(loss.detach())
        self._inside = True
        try:
            self.backward(tensors, *args, **kwargs)
        except Exception:
            self._ledger.mishap = True
            raise
        finally:
            self._inside = False
        self._ledger.backward(tensors)
        self.backwards += 1
        if self.backwards == self._unseen.period:
            self._end(False)

    def _study(self, losses: Any) -> None:
        if self.first_backward is None:
            self.weights = graph.weights(losses)
            for action in self.on_first_backward:
                action()
            self.first_backward = time.monotonic()
        if self.backwards < 4:
            self.dtypes |= graph.dtypes(losses)
            self.is_compiled |= any(map(graph.is_compiled, graph.nodes(losses)))
        if self._lead is None and not self._unseen.period:
            owned = [weight for each in self.optimizers for group in each.param_groups for weight in group["params"]]
            if self._unseen.look(self.weights if len(owned) < len(self.weights) else owned):
                self.backwards = 0
                self._ledger.forget()

    def _stepped(self, optimizer: Any, skipped: bool) -> None:
        self.calls += 1
        self._passes.on_turn()
        if optimizer is not self._lead and not self._is_counted(optimizer):
            self._ledger.apply()
        elif self.backwards or self.may_have_missed or self.first_backward is None:  # or it was seen through a wrapper
            self._other_steps = 0
            if (overflow := optimizer.__dict__.get("found_inf")) is not None:
                self.overflows.append(overflow)
            self._end(skipped)

    def _end(self, skipped: bool) -> None:
        self.last_backwards, self.backwards, self.may_have_missed = self.backwards, 0, False
        self.on_step(skipped)

    def _is_counted(self, optimizer: Any) -> bool:
        self.stepped.add(optimizer)
        weights = optimizer.param_groups[0]["params"]
        if self._lead is not None:
            if weights and weights[0] is self.weights[0]:  # frameworks wrap optimizers
                return True
            self._other_steps += 1
            if self._other_steps < _SUCCESSION + len(self.weights) * 10:
                return False
        if not (weights := [weight for group in optimizer.param_groups for weight in group["params"]]):
            return False
        self._lead, self.weights, self._unseen.period = optimizer, weights, 0
        self.backwards = max(1, self.backwards)
        self.on_succession()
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
