"""In a loader's worker: tensors whose pixels are still to be worked out, and batches that are made of them.

Whatever is done to one that is not known here, Pillow first makes it what the script would have had.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torchvision.transforms import functional

from scalesweep.trainables.data import deferred, undecoded
from scalesweep.trainables.data.deferred import Deferred
from scalesweep.trainables.data.images import Step


class Form(NamedTuple):
    """How pixels become a tensor."""

    size: tuple[int, int]  # width and height
    is_scaled: bool  # to floats from 0 to 1
    normal: tuple[tuple[float, ...], ...] = ()  # each channel's mean, and its deviation

    def of(self, pixels: torch.Tensor) -> torch.Tensor:
        made = pixels.float().div_(255) if self.is_scaled else pixels.clone()
        if self.normal:
            mean, deviation = _constants(self.normal, pixels.device)
            made.sub_(mean).div_(deviation)
        return made

    def shape(self) -> tuple[int, ...]:
        return 3, self.size[1], self.size[0]

    def dtype(self) -> torch.dtype:
        return torch.float32 if self.is_scaled else torch.uint8


@functools.lru_cache(maxsize=8)
def _constants(normal: Any, device: torch.device) -> Any:
    return torch.tensor(normal, dtype=torch.float32, device=device)[..., None, None].unbind()


class Way(NamedTuple):
    """From a file to a sample's tensor."""

    content: bytes
    steps: tuple[Step, ...]
    on_card: Any  # None where the card is not trusted with it
    form: Form

    def tensor(self) -> torch.Tensor:
        return self.form.of(pixels_of(self.content, self.steps))


def pixels_of(content: bytes, steps: tuple[Step, ...]) -> torch.Tensor:
    pixels: torch.Tensor = functional.pil_to_tensor(undecoded.decoded(content, steps))
    return pixels.contiguous()


def sample(way: Way) -> Deferred:
    made = Deferred.of(way.form.shape(), way.form.dtype(), way.tensor)
    vars(made)["way"] = way
    return made


def _note(leaf: Any, name: str) -> Any:
    return vars(leaf).get(name) if type(leaf) is Deferred and leaf.on_host is None else None


def way_of(leaf: Any) -> Way | None:
    way: Way | None = _note(leaf, "way")
    return way


def rows_of(leaf: Any) -> list[Way] | None:
    """Of a batch that is full, and of one form."""
    ways: list[Way] | None = _note(leaf, "rows")
    return ways if ways and all(ways) and len({each.form for each in ways}) == 1 else None


def batch(ways: list[Way | None], like: Form) -> Deferred:
    """A row is zeros until a sample is put there: by `batch[at] = sample`, or by `batch[at].copy_(sample)`."""

    def made() -> torch.Tensor:
        rows = [each.tensor() if each else torch.zeros(like.shape(), dtype=like.dtype()) for each in ways]
        return torch._C._VariableFunctions.stack(rows)

    whole = Deferred.of((len(ways), *like.shape()), like.dtype(), made)
    vars(whole).update(rows=ways, shortcuts={torch.Tensor.__getitem__: _row, torch.Tensor.__setitem__: _put})
    return whole


def stacked(samples: Sequence[Any]) -> Deferred | None:
    ways = list(map(way_of, samples))
    forms = {each and each.form for each in ways}
    return batch(ways, form) if len(forms) == 1 and (form := forms.pop()) else None


def _has_row(whole: Deferred, at: Any) -> bool:
    return type(at) is int and 0 <= at < len(_note(whole, "rows") or ())


def _put(whole: Deferred, at: Any, given: Any) -> Any:
    way = way_of(given)
    if not (way and _has_row(whole, at) and (way.form.shape(), way.form.dtype()) == (whole.shape[1:], whole.dtype)):
        return NotImplemented
    _note(whole, "rows")[at] = way
    return None


def _row(whole: Deferred, at: Any) -> Any:
    if not _has_row(whole, at):
        return NotImplemented
    row = Deferred.of(whole.shape[1:], whole.dtype, lambda: deferred.real(whole)[at])
    row.shortcuts = {
        torch.Tensor.copy_: lambda own, given, *_: own if _put(whole, at, given) is None else NotImplemented
    }
    return row
