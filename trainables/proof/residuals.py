"""The regressions inside a loss. One may need its outputs' resolution long before the whole loss shows that."""

import contextlib
import functools
import itertools
import re
from typing import Any

import torch

from scalesweep.trainables.training import batches, graph
from scalesweep.trainables.training.intermediates import are_batched

_OF_TWO = "MseLossBackward0", "SmoothL1LossBackward0", "HuberLossBackward0"
_OF_A_DIFFERENCE = "PowBackward0", "AbsBackward0"
_PURE = re.compile(r"\w+Backward\d+|torch::autograd::Copy\w+")  # torch's own derivatives
_NEAREST, _MOST = 200, 8  # nodes behind the loss; regressions among them


class Residual:
    def __init__(self, node: Any, error: torch.Tensor) -> None:
        self._node, self._error = node, error
        self._gradient: torch.Tensor | None = None
        self._sent: dict[Any, torch.Tensor] = {}  # to each marked output

    def size(self) -> float:
        return float(self._error.abs().nanmean())

    def listen(self, losses: Any) -> None:
        """Before the backward pass."""

        def note(gradients: Any, _: Any) -> None:
            found = next((each for each in gradients if each is not None), None)
            if found is not None and not are_batched([found]):
                self._gradient = found.detach().abs()

        self._node.register_hook(note)
        behind = _behind([self._node])
        own = behind - _behind([each.grad_fn for each in batches.tensors(losses)], without=self._node)
        shared = _way_to_outputs(behind - own)
        for node in own:
            if any(_name(*edge) or edge[0] in shared for edge in node.next_functions):
                node.register_hook(functools.partial(self._follow, shared, node.next_functions))
        self._node = None

    def _follow(self, shared: list[Any], edges: Any, gradients: Any, _: Any) -> None:
        """Takes its gradients alone through the nodes that other terms share. The engine has yet to run those."""
        waiting: dict[Any, dict[int, torch.Tensor]] = {node: {} for node in shared}

        def send(edges: Any, gradients: Any) -> None:
            for (node, number), each in zip(edges, gradients, strict=False):
                if each is None or not _is_dense(each) or are_batched([each]):
                    continue
                if name := _name(node, number):
                    self._sent[name] = self._sent.get(name, 0) + _fitted(each, node, number)
                elif node in waiting:
                    waiting[node][number] = waiting[node].get(number, 0) + _fitted(each, node, number)

        with torch.no_grad(), contextlib.suppress(RuntimeError, AttributeError):
            send(edges, gradients)
            for node in shared:
                if given := waiting.pop(node):
                    found = node(*map(given.get, range(len(node._input_metadata))))
                    send(node.next_functions, found if isinstance(found, tuple) else [found])

    def left(self) -> float:
        """Its weighted part of the loss, if that is a squared error."""
        return 0 if self._gradient is None else float((self._gradient * self._error).abs().nansum()) / 2

    def part_of(self, name: Any, seed: torch.Tensor) -> torch.Tensor:
        """Of an output's gradient. Where it cannot be followed, the elements that get back its very own are its."""
        assert self._gradient is not None
        if (sent := self._sent.get(name)) is not None and sent.shape == seed.shape:
            return sent
        return seed * torch.isin(seed.abs(), self._gradient.to(seed))


def mark(output: Any, name: Any) -> None:
    """A model's output. The mark is in the graph, so that it keeps no graph alive."""
    output.grad_fn.metadata[__name__, output.output_nr] = name


def _name(node: Any, number: int) -> Any:
    return node and node.metadata.get((__name__, number))


def _behind(nodes: list[Any], without: Any = None) -> set[Any]:
    """These, and all between them and the marked outputs."""
    found = set[Any]()
    while nodes:
        if (node := nodes.pop()) and node is not without and node not in found:
            found.add(node)
            nodes += (edge[0] for edge in node.next_functions if not _name(*edge))
    return found


def _way_to_outputs(nodes: set[Any]) -> list[Any]:
    """Those that lead to a marked output, last first. None, if running one of them twice might do harm."""
    way: dict[Any, None] = {}
    for node in sorted(nodes, key=lambda each: each._sequence_nr()):
        if any(_name(*edge) or edge[0] in way for edge in node.next_functions):
            way[node] = None
    return list(reversed(way)) if all(map(_can_run_twice, way)) else []


def _can_run_twice(node: Any) -> bool:
    if not _PURE.fullmatch(node.name()):
        return False
    saved = batches.leaves([getattr(node, name, None) for name in dir(node) if name.startswith("_raw_saved_")])
    return not any(getattr(each, "unpack_hook", True) for each in saved if each is not None)


def _fitted(gradient: torch.Tensor, node: Any, number: int) -> torch.Tensor:
    """As the engine would hand it over: summed over what was broadcast."""
    wanted = node._input_metadata[number]
    return gradient.detach().sum_to_size(wanted.shape).to(wanted.dtype)


def _saved(node: Any, name: str) -> torch.Tensor:
    """Unpacking what a hook has packed might run a checkpointed part again."""
    if getattr(node, f"_raw_saved_{name}").unpack_hook:
        raise AttributeError(name)
    saved: torch.Tensor = getattr(node, f"_saved_{name}").detach()
    return saved


def _error(node: Any) -> torch.Tensor | None:
    with contextlib.suppress(AttributeError, RuntimeError):
        if node.name() in _OF_TWO:
            return _saved(node, "self") - _saved(node, "target")
        if node.name() in _OF_A_DIFFERENCE and node.next_functions[0][0].name() == "SubBackward0":
            return _saved(node, "self")
    return None


def of(losses: Any) -> list[Residual]:
    """Ask before the backward pass frees what was saved."""
    errors = ((node, _error(node)) for node in itertools.islice(graph.nodes(losses), _NEAREST))
    dense = (Residual(node, each) for node, each in errors if each is not None and _is_dense(each))
    return list(itertools.islice(dense, _MOST))


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
