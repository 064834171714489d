"""Tells the ledger of each model's call and each backward pass, and notes what the first of them show."""

import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import _get_sequence_nr as _nodes_made

from scalesweep.trainables.hooks.patcher import Function
from scalesweep.trainables.live.iterations import Iterations
from scalesweep.trainables.live.ledger import Counted, Ledger
from scalesweep.trainables.training import batches, graph
from scalesweep.trainables.training.model import Model
from scalesweep.trainables.training.training import Training


class Counting:
    def __init__(self, training: Training, iterations: Iterations, ledger: Ledger) -> None:
        self.on_first_backward: list[Callable[[], None]] = []
        self.first_backward: float | None = None
        self.dtypes: set[torch.dtype] = set()  # that the first forward passes computed in
        self.is_compiled = False  # some of them
        self.losses: deque[torch.Tensor] = deque(maxlen=8)
        self._training, self._iterations, self._ledger = training, iterations, ledger
        self._next_loss = 0
        self._outputs: weakref.WeakSet[Any] = weakref.WeakSet()  # storages

    def watch(self) -> None:
        steps = self._training.steps
        self._training.models.on_new.append(self._count_calls)
        steps.around_backward.append(self._backward)
        steps.on_unseen.append(self._ledger.forget)
        steps.on_update.append(self._after_update)
        steps.has_loader = self._ledger.has_loader

    def begin_anew(self) -> None:
        self.dtypes, self.is_compiled = set(), False
        self.losses.clear()

    def _after_update(self, optimizer: Any) -> None:
        self._ledger.apply()
        if (overflow := optimizer.__dict__.get("found_inf")) is not None:  # a fused one skips steps on the device
            self._training.overflows.append(overflow)

    def _backward(self, inner: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        iterations = self._iterations
        if iterations.activities:
            iterations.settle()
        elif iterations.fetched:
            iterations.turn, iterations.fetched = iterations.turn + 1, False
        if iterations.steps < iterations.origin + 2:
            self._study_loss(tensors)
        if iterations.steps >= self._next_loss:
            self._next_loss, loss = iterations.steps + 8, tensors[0] if type(tensors) is tuple else tensors
            if isinstance(loss, torch.Tensor) and not loss.ndim:
                self.losses.append(loss.detach())
        try:
            inner(tensors, *args, **kwargs)
        except Exception:
            self._ledger.has_waste = True
            raise
        self._ledger.backward(tensors)

    def _study_loss(self, losses: Any) -> None:
        if self.first_backward is None:
            for action in self.on_first_backward:
                action()
            self.first_backward = time.monotonic()
        if self._training.steps.backwards < 4:
            self.dtypes |= graph.dtypes(losses)
            self.is_compiled |= any(map(graph.is_compiled, graph.nodes(losses)))

    def _count_calls(self, model: Model) -> None:
        inner, ledger, models = model.call, self._ledger, self._training.models
        counted = Counted(model, [weight for weight in model.module.parameters() if weight.requires_grad])

        def call(*args: Any, **kwargs: Any) -> Any:
            before = _nodes_made()
            try:
                output = self._study(counted, inner, args, kwargs) if models.is_looking else inner(*args, **kwargs)
            except Exception:
                ledger.has_waste = True
                raise
            if (after := _nodes_made()) > before and torch.is_grad_enabled():  # autocast makes nodes even without
                given = args[0] if args and type(args[0]) is torch.Tensor and args[0].ndim else _input(args, kwargs)
                derived = ledger.by_inputs and len(models.all) > 1 and self._is_derived(given, output)
                ledger.forward(counted, given, derived, before, after)
            return output

        model.call = call

    def _study(self, counted: Counted, inner: Function, args: Any, kwargs: Any) -> Any:
        """One of the first calls, in which there is time to see how the model reads its input."""
        if not torch.is_grad_enabled():
            return inner(*args, **kwargs)
        given = _input(args, kwargs)
        if not (self._ledger.has_loader() or counted.is_chained):
            weights = set(map(id, counted.trainable))
            counted.is_chained = any(id(each) in weights for each in graph.leaves(batches.tensors((args, kwargs))))
        layers = [each for each in counted.model.module.modules() if getattr(each, "batch_first", True) is False]
        if not layers or given is None or given.ndim < 2 or counted.time_major or self._ledger.has_loader():
            return inner(*args, **kwargs)

        def see(_: nn.Module, inputs: Any) -> None:
            if inputs and isinstance(inputs[0], torch.Tensor):
                counted.time_major = counted.time_major or tuple(inputs[0].shape[:2])

        hooks = [layer.register_forward_pre_hook(see) for layer in layers]
        try:
            return inner(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()
            counted.batch_dim = int(counted.time_major == tuple(given.shape[:2]))

    def _is_derived(self, given: torch.Tensor | None, output: Any) -> bool:
        """Whether the input is another model's output, as a GAN's fakes are, and so no sample."""
        derived = given is not None and (given.requires_grad or _storage(given) in self._outputs)
        self._outputs.update(filter(None, map(_storage, batches.tensors(output))))
        return derived


def _storage(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if type(tensor) is torch.Tensor and tensor.layout is torch.strided else None


def _input(args: Any, kwargs: Any) -> torch.Tensor | None:
    """The tensor that holds the batch, or one in the shape of the array that does."""
    if isinstance(ids := kwargs.get("input_ids"), torch.Tensor):
        return ids
    leaves = batches.leaves((args, kwargs))
    tensors = (each for each in leaves if isinstance(each, torch.Tensor) and each.ndim and not each.is_nested)
    arrays = (each for each in leaves if hasattr(each, "__array_function__") and each.ndim)
    return next(itertools.chain(tensors, (torch.empty(each.shape, device="meta") for each in arrays)), None)
