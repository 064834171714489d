"""The regressions inside a loss. One may need its outputs' resolution long before the whole loss shows that."""

import contextlib
import functools
import itertools
from typing import Any

import torch

from scalesweep.trainables.training import batches, graph
from scalesweep.trainables.training.intermediates import are_batched

_OF_TWO = "MseLossBackward0", "SmoothL1LossBackward0", "HuberLossBackward0"
_OF_A_DIFFERENCE = "PowBackward0", "AbsBackward0"
_NEAREST, _MOST = 200, 8  # nodes behind the loss; regressions among them


class Residual:
    def __init__(self, node: Any, error: torch.Tensor) -> None:
        self._node, self._error = node, error
        self._gradient: torch.Tensor | None = None
        self._sent: dict[Any, torch.Tensor] = {}  # to each marked output, by steps that lead nowhere else

    def size(self) -> float:
        return float(self._error.abs().nanmean())

    def listen(self, losses: Any) -> None:
        """Before the backward pass."""

        def note(gradients: Any, _: Any) -> None:
            found = next((each for each in gradients if each is not None), None)
            if found is not None and not are_batched([found]):
                self._gradient = found.detach().abs()

        def note_sent(names: list[Any], gradients: Any, _: Any) -> None:
            for name, each in zip(names, gradients, strict=False):
                if name and each is not None and _is_dense(each) and not are_batched([each]):
                    self._sent[name] = self._sent.get(name, 0) + each.detach()

        self._node.register_hook(note)
        roots = [each.grad_fn for each in batches.tensors(losses)]
        for node in _behind([self._node]) - _behind(roots, without=self._node):
            if any(names := [_name(*edge) for edge in node.next_functions]):
                node.register_hook(functools.partial(note_sent, names))
        self._node = None

    def left(self) -> float:
        """Its weighted part of the loss, if that is a squared error."""
        return 0 if self._gradient is None else float((self._gradient * self._error).abs().nansum()) / 2

    def part_of(self, name: Any, seed: torch.Tensor) -> torch.Tensor:
        """Of an output's gradient. Where its way is shared, the elements that get back its very gradient are its."""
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
