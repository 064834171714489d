"""Replays the update of an optimizer that has no fused kernel, and that takes a dozen launches for one.

The graph works out the step for a learning rate of 1, and never sees the weights. So the rate may change at any step.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from scalesweep.trainables.graphs import recorder
from scalesweep.trainables.hooks.patcher import Function
from scalesweep.trainables.training.tally import Tally

KINDS = "adadelta", "rmsprop"  # their steps are in proportion to the rate, and do not depend on their count
_FORM = attrgetter("shape", "dtype")
_OTHERWISE = "capturable", "differentiable", "has_complex", "maximize"
_MOST_BYTES = 2**26  # of weights. Beyond, the launches hide behind the kernels, and the graph's copies would be large
_PATIENCE, _STEPS_PER_RECORDING = 3, 200


@dataclass
class _Group:
    key: Any = None  # all that its graph would freeze
    wait: int = 0  # steps, for which that must still hold
    recordings: int = 0
    replay: tuple[Callable[[], None], list[torch.Tensor], list[torch.Tensor]] | None = None  # its gradients and steps


def _record(original: Function, weights: Any, states: Any, options: dict[str, Any]) -> Any:
    if any(type(each) is not torch.nn.Parameter or each.device != weights[0].device for each in weights):
        return None
    if any(each.dtype is not torch.float32 for each in weights) or sum(each.nbytes for each in weights) > _MOST_BYTES:
        return None
    gradients, steps = ([torch.zeros_like(each) for each in weights] for _ in range(2))
    counts, before = [torch.zeros(()) for _ in weights], [(each, each.clone()) for column in states for each in column]

    def work() -> None:
        torch._foreach_zero_(steps)
        original(steps, gradients, *states, counts, **options | {"lr": 1.0, "weight_decay": 0})

    try:
        work()
        return recorder.Recorder(weights[0].device).record(work), gradients, steps
    finally:
        for state, content in before:
            state.copy_(content)


class Updates:
    """It stands in for one of torch's functional optimizers."""

    def __init__(self, tally: Tally) -> None:
        self._tally, self._one = tally, torch.ones((), device="cpu")
        self._groups: Any = WeakIdKeyDictionary()  # by their first tensor of state

    def __call__(self, original: Function, *lists: Any, **options: Any) -> None:
        if is_dynamo_compiling() or len(lists) < 5 or not (replay := self._find(original, lists, options)):
            return original(*lists, **options)
        run, gradients, steps = replay
        torch._foreach_copy_(gradients, lists[1])
        if options["weight_decay"]:
            torch._foreach_add_(gradients, lists[0], alpha=options["weight_decay"])
        run()
        torch._foreach_add_(lists[0], steps, alpha=options["lr"])
        torch._foreach_add_(lists[-1], self._one, alpha=1)
        return None

    def _find(self, original: Function, lists: Any, options: dict[str, Any]) -> Any:
        weights, _, *states, counts = lists
        if not weights or any(map(options.get, _OTHERWISE)) or any(map(torch.is_tensor, options.values())):
            return None
        tensors = [each for column in states for each in column]
        if {*map(type, tensors)} != {torch.Tensor} or not counts[0].is_cpu or torch._C._len_torch_dispatch_stack():
            return None
        frozen = options | {"lr": None, "weight_decay": None}
        key = frozen, *map(torch.Tensor.data_ptr, tensors), *map(torch.Tensor.stride, tensors), *map(_FORM, tensors)
        group = self._groups.get(tensors[0]) or self._groups.setdefault(tensors[0], _Group())
        if key != group.key:
            group.key, group.wait, group.replay = key, _PATIENCE + _STEPS_PER_RECORDING * group.recordings, None
        group.wait -= 1
        if not group.wait:
            group.recordings += 1
            with contextlib.suppress(Exception), self._tally.preparing():  # it then runs as it is
                group.replay = _record(original, weights, states, options)
        return group.replay
