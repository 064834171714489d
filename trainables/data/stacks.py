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


class Form(NamedTuple):
    """How pixels become a tensor."""

    size: tuple[int, int]  # width and height
    is_scaled: bool  # to floats from 0 to 1
    normal: tuple[tuple[float, ...], ...] = ()  # each channel's mean, and its deviation
    multiplies: bool = False  # by a 255th, as v2 does, which rounds otherwise

    def of(self, pixels: torch.Tensor) -> torch.Tensor:
        made = pixels.to(self.dtype(), copy=True)
        if self.is_scaled:
            made = made.mul_(1 / 255) if self.multiplies else made.div_(255)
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
    steps: tuple[Any, ...]  # Pillow's; and then those on its tensor, which have a function in place of a name
    on_card: Any  # the file's kind, which is None where the card is not trusted with it, and the plan
    form: Form

    def tensor(self) -> torch.Tensor:
        return self.form.of(pixels_of(self.content, self.steps))


def pixels_of(content: bytes, steps: tuple[Any, ...]) -> torch.Tensor:
    pillows = tuple(each for each in steps if not callable(each[0]))
    pixels: torch.Tensor = functional.pil_to_tensor(undecoded.decoded(content, pillows))
    for function, args, kwargs in steps[len(pillows) :]:
        pixels = function(pixels, *args, **kwargs)
    return pixels.contiguous()


def normalized(way: Way, mean: Any, std: Any, inplace: bool = False) -> Way | None:
    given = [each.tolist() if torch.is_tensor(each) and each.dim() == 1 else each for each in (mean, std)]
    is_known = all(isinstance(each, tuple | list) and len(each) in (1, 3) for each in given) and 0 not in given[1]
    if inplace or way.form.normal or not way.form.is_scaled or not is_known:
        return None
    normal = tuple(tuple(map(float, each)) * (3 // len(each)) for each in given)
    return way._replace(form=way.form._replace(normal=normal))


def sample(way: Way, kind: type[Deferred] = Deferred) -> Deferred:
    made = kind.of(way.form.shape(), way.form.dtype(), way.tensor)
    vars(made)["way"] = way
    return made


def _note(leaf: Any, name: str) -> Any:
    return vars(leaf).get(name) if isinstance(leaf, Deferred) and leaf.on_host is None else None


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
