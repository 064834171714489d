"""Works out Pillow's crops, resizes, flips and changes of colour for a whole batch, in a few kernels.

Along either side of an image, its crops, resizes and flips together are one matrix.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
ENHANCERS = "Brightness", "Contrast", "Color"
_LUMA = 0.299, 0.587, 0.114
_AT_ONCE = 2**25  # pixels, with their padding
_ALIGNED = 32


class Span(NamedTuple):
    """Along one side: `length` pixels, which begin at `start` in their source and lie `stride` apart."""

    start: float
    stride: float
    length: int
    low: int  # no pixel of the source outside these two counts
    high: int
    resample: int = 0  # until it is resized

    @staticmethod
    def whole(length: int) -> "Span":
        return Span(0, 1, length, 0, length)


Side = tuple[Span, ...]  # each is the source of the next


def cropped(side: Side, begin: int, end: int) -> Side:
    last = side[-1]._replace(start=side[-1].start + begin * side[-1].stride, length=end - begin)
    if not last.resample:
        low = int(min(last.start, last.start + last.length * last.stride))
        last = last._replace(low=low, high=low + last.length)
    return *side[:-1], last


def flipped(side: Side) -> Side:
    last = side[-1]
    return *side[:-1], last._replace(start=last.start + last.length * last.stride, stride=-last.stride)


def resized(side: Side, length: int, resample: int) -> Side:
    *before, last = (*side, Span.whole(side[-1].length)) if side[-1].resample else side
    return *before, last._replace(stride=last.stride * last.length / length, length=length, resample=int(resample))


class Plan(NamedTuple):
    """For one image."""

    size: tuple[int, int]  # of the file: its width and height
    across: Side
    down: Side
    colours: tuple[tuple[int, float], ...] = ()  # an enhancer's number and its factor; they come last

    @staticmethod
    def whole(size: tuple[int, int]) -> "Plan":
        return Plan(size, (Span.whole(size[0]),), (Span.whole(size[1]),))


class Plans(NamedTuple):
    """For a batch: arrays with a row for each image. Shorter plans are filled up with steps that change nothing."""

    sizes: Any
    across: Any
    down: Any
    colours: Any

    @staticmethod
    def of(plans: Sequence[Plan]) -> "Plans":
        def filled(rows: Any, filler: Any) -> Any:
            most = max(map(len, rows))
            return np.array([(*row, *[filler(row)] * (most - len(row))) for row in rows], np.float32)

        sizes, across, down, colours = zip(*plans, strict=True)
        sides = [filled(each, lambda side: Span.whole(side[-1].length)) for each in (across, down)]
        return Plans(np.array(sizes), sides[0], sides[1], filled(colours, lambda _: (0, 1)).reshape(len(plans), -1, 2))


def _room(length: float) -> int:
    return -(-int(length) // _ALIGNED) * _ALIGNED


def _sent(array: Any, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def _band(spans: Any, rows: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each new pixel: those around it in the source, from `low` on; which of them count; and Pillow's weights."""
    start, stride, _, low, high, resample = _sent(spans, device)[..., None, None].unbind(1)
    centres = start - low + (torch.arange(rows, device=device)[:, None] + 0.5) * stride
    reach = int(2 * max(1, abs(spans[:, 1]).max())) + 3
    places = centres.floor() + torch.arange(-reach, reach + 1, device=device)
    apart = (places + 0.5 - centres).abs() / stride.abs().clamp(min=1)
    near, far = (1 - apart).clamp(min=0), (2 - apart).clamp(min=0)
    cubic = far.square() * (far - 1) / 2 - near.square() * (2 * near - 1)  # Keys's, from the two ramps
    inside = (places >= 0) & (places < high - low)
    return places, inside, cubic.where(resample == int(Image.Resampling.BICUBIC), near) * inside


def _matrix(places: torch.Tensor, weights: torch.Tensor, columns: int, dtype: torch.dtype) -> torch.Tensor:
    weights = (weights / weights.sum(2, keepdim=True).clamp(min=0.1)).to(dtype)
    return weights.new_zeros(*places.shape[:2], columns).scatter_add_(2, places.clamp(0, columns - 1).long(), weights)


def _matrices(sides: Any, is_halved: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    """The second also blurs the source by 1, 2, 1, where it `is_halved`."""
    lengths, device = sides[:, :, 2].max(0), is_halved.device
    sizes = [*map(_room, ((sides[:, 0, 4] - sides[:, 0, 3]).max(), *lengths[:-1])), int(lengths[-1])]
    places, inside, sharp = _band(sides[:, 0], sizes[1], device)
    blurred = ((sharp.roll(1, 2) + sharp.roll(-1, 2)) * is_halved + 2 * sharp) * inside
    made = [_matrix(places, each, sizes[0], dtype) for each in (sharp, blurred)]
    for at in range(1, len(lengths)):
        places, _, weights = _band(sides[:, at], sizes[at + 1], device)
        made = [_matrix(places, weights, sizes[at], dtype) @ each for each in made]
    return made


def _luma(pixels: torch.Tensor) -> torch.Tensor:
    red, green, blue = pixels.chunk(3, 1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def _moved(flat: torch.Tensor, begins: Any, plans: Plans, halved: Any) -> torch.Tensor:
    """nvJPEG repeats a halved colour, where Pillow's libjpeg interpolates it: on photographs, up to a level or two.

    A blur by 1, 2, 1 turns the one into the other. So the colour is taken from a blurred copy, and the brightness not.
    """
    device, dtype = flat.device, torch.float16 if flat.is_cuda else torch.float32
    is_halved = _sent(halved, device)[:, None, None]
    across, down = (_matrices(each, is_halved, dtype) for each in (plans.across, plans.down))
    corners = np.stack([begins, *plans.sizes.T, plans.across[:, 0, 3].astype(int), plans.down[:, 0, 3].astype(int)])
    begin, width, height, left, top = _sent(corners, device)[..., None, None]
    rows = (top + torch.arange(down[0].shape[2], device=device)).minimum(height - 1)
    starts = begin + (torch.arange(3, device=device)[:, None] * height + rows) * width + left
    source = flat.unfold(0, across[0].shape[2], 1)[starts.flatten(1)].to(dtype)  # what lies beyond has no weight
    sharp, blurred = (
        (second[:, None] @ (source @ first.mT).clamp_(0, 255).unflatten(1, (3, -1)))
        for first, second in zip(across, down, strict=True)
    )
    return blurred.add_(_luma(sharp.sub_(blurred))).round_().clamp_(0, 255)


def _enhanced(pixels: torch.Tensor, colours: Any) -> torch.Tensor:
    """Each enhancer blends with its own: black, the mean grey, or the image in grey. Pillow rounds that down."""
    for number, factor in _sent(colours.transpose(1, 2, 0), pixels.device)[..., None, None, None]:
        grey = _luma(pixels := pixels.float()).round_()
        other = grey.where(number == 2, grey.mean((2, 3), keepdim=True).round_() * (number == 1))
        pixels = other.lerp(pixels, factor).floor_().clamp_(0, 255)
    return pixels


def drawn(decoded: list[torch.Tensor], plans: Plans, halved: Sequence[bool]) -> torch.Tensor:
    """Images of like size go together, since each is padded to the largest."""
    device, counts = decoded[0].device, 3 * plans.sizes.prod(1)
    ending = decoded[0].new_zeros(_room(plans.sizes.max()))
    flat, begins = torch._utils._flatten_dense_tensors([*decoded, ending]), counts.cumsum() - counts
    sides = np.maximum(*(each[:, 0, 4] - each[:, 0, 3] for each in (plans.across, plans.down)))
    size = int(plans.down[0, -1, 2]), int(plans.across[0, -1, 2])
    made, left = flat.new_empty(len(decoded), 3, *size), np.argsort(-sides)
    with torch.autocast(device.type, enabled=False):
        while len(left):
            some, left = np.split(left, [max(1, _AT_ONCE // max(int(sides[left[0]]), *size) ** 2)])
            own = Plans(*(each[some] for each in plans))
            pixels = _enhanced(_moved(flat, begins[some], own, np.array(halved)[some]), own.colours)
            made[_sent(some, device)] = pixels.to(torch.uint8)
    return made
