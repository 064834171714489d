"""Runs the update of Adam, AdamW, Adagrad and SGD through their fused kernels.

The optimizer's options and state stay as the script's own step would leave them. So a checkpoint, a rollback or a
gradient scaler has nothing to notice.
"""

import sys
from operator import attrgetter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, standing
from scalesweep.trainables.training.tally import StepAside, reason
from scalesweep.trainables.training.training import Training

_AXIS = "fused_optimizer"
_KINDS = {"adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "sgd": "SGD"}
_DTYPE, _DEVICE = attrgetter("dtype"), attrgetter("device")
_UNFUSABLE = ("capturable", "differentiable", "has_complex", "has_sparse_grad")
_AUDITED = 2**24  # numbers, of an audit's copies


def _require_alike(weights: list[torch.Tensor], others: list[list[Any]]) -> None:
    """A fused kernel walks all its tensors in memory order, and does not always check that they agree."""
    strides, dtypes = list(map(torch.Tensor.stride, weights)), list(map(_DTYPE, weights))
    if {*map(type, weights)} - {torch.Tensor, torch.nn.Parameter} or len({*map(_DEVICE, weights)}) > 1:
        raise StepAside("the weights are sharded, or lie on several devices")
    if not {*dtypes} <= {torch.float32, torch.float64}:
        raise StepAside("the weights are in half precision, where a fused update rounds otherwise")
    if not all(map(torch.Tensor.is_contiguous, weights)) and not all(map(_is_dense, weights)):
        raise StepAside("a weight is a slice of another tensor")
    for tensors in others:
        if list(map(_DTYPE, tensors)) != dtypes or (
            list(map(torch.Tensor.stride, tensors)) != strides and not all(map(_lies_alike, tensors, weights))
        ):
            raise StepAside("a gradient or the optimizer's state is laid out otherwise than its weight")


def _is_dense(weight: torch.Tensor) -> bool:
    return weight.permute(sorted(range(weight.dim()), key=weight.stride, reverse=True)).is_contiguous()


def _lies_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(one.shape, one.stride(), other.stride(), strict=True))


class _Fused:
    def __init__(self, training: Training, counts_steps: bool) -> None:
        self._training, self._counts_steps = training, counts_steps
        self._counters: dict[tuple[torch.device, int], tuple[torch.Tensor, list[torch.Tensor]]] = {}
        self._uses, self._objection = 0, ""

    def __call__(self, original: Function, *lists: Any, **options: Any) -> None:
        if is_dynamo_compiling() or options.get("fused") or not lists or not lists[0]:
            return original(*lists, **options)
        try:
            if not self._is_sound(original, lists, options):
                return original(*lists, **options)
        except StepAside as error:
            self._training.tally.aside(_AXIS, str(error))
            return original(*lists, **options)
        self._update(original, lists, options)
        self._training.tally.acting.add(_AXIS)
        return None

    def _is_sound(self, original: Function, lists: Any, options: dict[str, Any]) -> bool:
        if self._objection:
            raise StepAside(self._objection)
        if any(map(options.get, _UNFUSABLE)) or any(isinstance(each, torch.Tensor) for each in options.values()):
            raise StepAside("the optimizer has an option that its fused form lacks")
        states = [each for each in (lists[1:-1] if self._counts_steps else lists[1:]) if each]
        if any(tensor is None for tensor in states[-1]):  # SGD has no momentum yet, or never
            if options["momentum"]:
                return False
            states.pop()
        _require_alike(lists[0], states)
        is_due, self._uses = self._training.is_audit_due(self._uses), self._uses + 1
        if is_due and self._training.guarded:
            self._audit(original, lists, options)
        return True

    def _update(self, original: Function, lists: Any, options: dict[str, Any]) -> None:
        device, steps = lists[0][0].device, lists[-1]
        if self._counts_steps and steps[0].device != device:  # the kernel reads its counts on the card
            if (key := (device, len(steps))) not in self._counters:
                self._counters[key] = (block := torch.zeros(len(steps), device=device)), list(block)
            block, counters = self._counters[key]
            block.copy_(torch.stack(steps), non_blocking=True)
            torch._foreach_add_(steps, torch.ones(()), alpha=1)
            lists = *lists[:-1], counters
        original(*lists, **options | {"fused": True, "foreach": False})

    def _audit(self, original: Function, lists: Any, options: dict[str, Any]) -> None:
        """Both updates, on copies of as many weights as there is room for."""
        total = 0
        chosen = [at for at, each in enumerate(lists[0]) if (total := total + each.numel()) <= _AUDITED or not at]
        own, found = (
            [
                [each[at] if each[at] is None else each[at].detach().clone() for at in chosen] if each else []
                for each in lists
            ]
            for _ in range(2)
        )
        try:
            original(*own, **options)
            self._update(original, found, options)
            for at, mine, theirs in zip(chosen, own[0], found[0], strict=True):
                moved, error = float((mine - lists[0][at]).norm()), float((theirs - mine).norm())
                if error > 0.01 * moved + 1e-6 * float(mine.norm()):
                    raise StepAside(f"in a check of one step, an update was off by {error / (moved or error):.0%}")
        except Exception as error:
            self._objection = reason(error)
            raise StepAside(self._objection) from None


def install(training: Training, on: bool, patches: Patches) -> None:
    def unfused(original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | ({"fused": None} if kwargs.get("fused") else {}))

    for name, kind in _KINDS.items():
        if on:
            patches.around(sys.modules[f"torch.optim.{name}"], name)(_Fused(training, name != "sgd"))
        else:
            patches.around(getattr(torch.optim, kind), "__init__")(unfused)
    if not on:
        standing(training, _AXIS, patches)


def _able(training: Training) -> list[Any]:
    return [each for each in list(training.steps.stepped) or training.steps.optimizers if "fused" in each.defaults]


def observe(training: Training) -> bool:
    able = _able(training)
    return bool(able) and all(group.get("fused") for each in able for group in each.param_groups)


LEVER = Lever(Stage.OPTIMIZER, Promise.ROUNDING, install, observe, lambda training: bool(_able(training)))
