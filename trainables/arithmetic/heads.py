"""The layers that stay in the script's precision under autocast: those that make the outputs, and recurrent ones.

In bf16 a prediction near 2,000 could only be a multiple of 8. And cuDNN would run a recurrent layer in fp16, whose
small gradients underflow.
"""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from scalesweep.trainables.graphs import recurrent
from scalesweep.trainables.hooks.patcher import Function, Swaps
from scalesweep.trainables.training import batches, intermediates

HALVES = (torch.float16, torch.bfloat16)
_WIDE = 2**22  # weights; such a layer scores a vocabulary, and is too much of the step to keep in float32
_PRODUCTS = ("AddmmBackward", "MmBackward", "ConvolutionBackward", "BmmBackward")
_ON_THE_WAY = ("TBackward", "ToCopyBackward", "TransposeBackward", "ViewBackward", "ExpandBackward")
_LAYERS = ("linear", *(f"conv{kind}{count}d" for kind in ("", "_transpose") for count in (1, 2, 3)))


def widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


def widen_all(output: Any) -> Any:
    """Inside objects too, such as a distribution or a transformer's cache. What was one tensor stays one."""
    halves = {id(each): each for each in batches.reachable_tensors(output) if each.dtype in HALVES}
    wide = {number: intermediates.widened(each) for number, each in halves.items()}

    def widen(depth: int, leaf: Any) -> Any:
        if depth and hasattr(leaf, "__dict__") and not isinstance(leaf, torch.Tensor | torch.nn.Module | type):
            for name, value in list(vars(leaf).items()):
                if any(id(each) in wide for each in batches.reachable_tensors(value, depth - 1)):
                    vars(leaf)[name] = batches.map_leaves(functools.partial(widen, depth - 1), value)
        return wide.get(id(leaf), leaf)

    return batches.map_leaves(functools.partial(widen, 3), output)


def last_weights(output: Any) -> list[torch.Tensor]:
    """Of the products from which the outputs come with no other product or normalisation between."""
    queue = [each.grad_fn for each in batches.tensors(output) or batches.reachable_tensors(output) if each.grad_fn]
    seen, found = set(queue), list[Any]()
    while queue:
        node = queue.pop()
        earlier = [each for each, _ in node.next_functions if each is not None]
        if node.name().startswith(_PRODUCTS):
            found += filter(lambda weight: weight is not None, map(_weight, earlier))
        elif "Norm" not in node.name() and "Rnn" not in node.name():
            queue += (each for each in earlier if each not in seen)
            seen.update(earlier)
    return [each for each in found if each.dim() > 1 and each.numel() <= _WIDE]


def _weight(node: Any) -> Any:
    while node is not None and node.name().startswith(_ON_THE_WAY):
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)


class Heads:
    def __init__(self, device_type: str) -> None:
        self.weights: list[torch.Tensor] = []  # of the model whose call is in progress
        self._device_type = device_type
        layers = [(functional, name, self._layer) for name in _LAYERS]
        self.swaps = Swaps([*layers, *((torch._VF, name, self._recurrent) for name in recurrent.NAMES)])

    def _exactly(self, original: Function, args: Any, kwargs: Any) -> Any:
        off = torch.autocast(self._device_type, enabled=False) if is_dynamo_compiling() else torch._C._DisableAutocast()
        with off:
            return original(*args, **kwargs)

    def _layer(self, original: Function) -> Function:
        def call(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
            for head in self.weights:
                if head is weight or (not is_dynamo_compiling() and _is_replica(weight, head)):
                    return self._exactly(original, (widened(input), weight, *args), kwargs)
            return original(input, weight, *args, **kwargs)

        return call

    def _recurrent(self, original: Function) -> Function:
        return lambda *args: self._exactly(original, batches.map_leaves(widened, args), {})


def _is_replica(weight: torch.Tensor, head: torch.Tensor) -> bool:
    """A graph's alias of it, or DataParallel's copy."""
    if weight.shape != head.shape:
        return False
    return weight.data_ptr() == head.data_ptr() or (weight.grad_fn is not None and "Broadcast" in weight.grad_fn.name())
