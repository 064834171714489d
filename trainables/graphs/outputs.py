"""What a replay hands to the script: copies, since the next replay overwrites a graph's own tensors.

They share memory just where the model's own outputs did, so that a write to one still arrives in the other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from scalesweep.trainables.training import intermediates
from scalesweep.trainables.training.tally import StepAside


class _Part(NamedTuple):
    is_copied: bool  # or its source outlasts the call
    source: int
    strides: tuple[int, ...]  # of the source, in the graph
    view: tuple[Any, Any, Any] | None  # its shape, strides and offset, unless it is the source itself
    is_detached: bool


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    storage = one.untyped_storage()
    if one is other or not storage.nbytes() or storage.data_ptr() != other.untyped_storage().data_ptr():
        return one is other
    if one.dtype != other.dtype:
        raise StepAside("the model returns the same memory as two types")
    marks = torch.zeros(storage.nbytes() // one.element_size(), dtype=torch.bool, device="cpu")
    marks.as_strided(one.shape, one.stride(), one.storage_offset()).fill_(True)
    return bool(marks.as_strided(other.shape, other.stride(), other.storage_offset()).any())


def _place(tensor: torch.Tensor, among: Sequence[torch.Tensor]) -> int | None:
    return next((at for at, each in enumerate(among) if each is tensor), None)


class Outputs:
    def __init__(self, results: Sequence[torch.Tensor], lasting: Sequence[torch.Tensor]) -> None:
        """`results` are all that the captured call left for the script. `lasting` are those that it could read."""
        self.copied: list[torch.Tensor] = []
        self._picks: list[tuple[int, bool]] = []  # a result, and whether its base is copied instead
        self._parts = [self._plan(each, results, lasting) for each in results]
        self._is_plain = len(self.copied) == len(results) and not any(part.view for part in self._parts)
        self.intermediate = intermediates.among(self.copied)
        if any(self._parts[at].view for at in intermediates.among(results)):
            raise StepAside("the model returns a view of another output, and computes with it too")

    def _plan(self, tensor: torch.Tensor, results: Sequence[Any], lasting: Sequence[Any]) -> _Part:
        at = next((at for at, each in enumerate(lasting) if _overlap(tensor, each)), None)
        if is_copied := at is None:
            sharing = [at for at, each in enumerate(results) if _overlap(tensor, each)]
            first = max(sharing, key=lambda at: results[at].requires_grad)
            is_shared = any(results[at] is not tensor for at in sharing)
            source = _base(results[first]) if is_shared else tensor
            if is_shared and source.nbytes != source.untyped_storage().nbytes():
                raise StepAside("the model's outputs share memory in a way that a replay could not renew")
            if (at := _place(source, self.copied)) is None:
                at = len(self.copied)
                self.copied.append(source)
                self._picks.append((first, is_shared))
        else:
            source = lasting[at]
        if tensor.requires_grad and tensor is not source and _base(tensor) is not source:
            raise StepAside("the model's outputs share memory in a way that a replay could not renew")
        view = tensor.shape, tensor.stride(), tensor.storage_offset() - source.storage_offset()
        return _Part(is_copied, at, source.stride(), None if tensor is source else view, not tensor.requires_grad)

    def picked(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What `copied` would be for another run of the same call."""
        return [_base(results[at]) if is_shared else results[at] for at, is_shared in self._picks]

    def results(self, copies: Sequence[Any], given: list[Any], others: list[Any]) -> Sequence[torch.Tensor]:
        """The last two are the script's own tensors, in the order of `lasting`."""
        if self._is_plain:
            return copies
        lasting = given + others
        return [_made((copies if part.is_copied else lasting)[part.source], part) for part in self._parts]


def _made(source: torch.Tensor, part: _Part) -> torch.Tensor:
    if part.view is None:
        return source
    if source.stride() != part.strides:  # an input that lies otherwise than the graph's copy of it
        source = source.new_empty_strided(source.shape, part.strides).copy_(source)
    shape, strides, offset = part.view
    return (source.detach() if part.is_detached else source).as_strided(
        shape, strides, source.storage_offset() + offset
    )
