"""Works out a worker's order on the card, and keeps a check on how far that is from Pillow."""

import contextlib
import functools
import mmap
import statistics
import weakref
from collections import deque
from typing import Any

import torch
import torchvision

from scalesweep.trainables.data import drawing
from scalesweep.trainables.data.deferred import Deferred
from scalesweep.trainables.data.orders import Order
from scalesweep.trainables.training import rerun
from scalesweep.trainables.training.tally import StepAside, reason
from scalesweep.trainables.training.training import Training

AXIS = "gpu_images"
_LATEST = 256  # images, over which the mean is taken
_GROSS = 8  # times the limit, that one image may be off
_ALIVE: weakref.WeakValueDictionary[int, "Renderer"] = weakref.WeakValueDictionary()


class _Posted:
    """It becomes a tensor as it is unpickled: in the loader's pinning thread, if there is one, and so ahead of time."""

    def __init__(self, number: int, order: Order) -> None:
        self._content = number, order

    def __reduce__(self) -> Any:
        return _received, self._content


def _received(number: int, order: Order) -> torch.Tensor:
    renderer = _ALIVE.get(number)
    made = renderer.tensor(order) if renderer and renderer.is_on() else None
    return order.form.of(order.by_pillow()) if made is None else made


class Renderer:
    """For one loader."""

    def __init__(self, training: Training) -> None:
        self.objection: str | None = None
        self.limit, self.has_heard = training.pixel_levels, False
        self._training, self._errors = training, deque[float](maxlen=_LATEST)
        self._is_off = mmap.mmap(-1, 1)  # shared with the workers
        self._stream: Any = None
        _ALIVE[id(self)] = self

    def is_on(self) -> bool:
        return not self._is_off[0]

    def stop(self, why: str | None = None) -> None:
        self.objection = why or self.objection
        self._is_off[0] = 1

    def post(self, order: Order) -> Any:
        return _Posted(id(self), order)

    def tensor(self, order: Order) -> Deferred | None:
        self.has_heard = True
        try:
            with rerun.CAPTURING, self._aside() as device:
                pixels = self._pixels(order, device)
        except Exception as error:
            self.stop(reason(error))
            return None
        gather = functools.partial(self._handed, order, pixels)
        batch = Deferred.of((len(pixels), *order.form.shape()), order.form.dtype(), gather)
        batch.own = functools.partial(order.form.of, order.own) if len(order.own) == len(pixels) else None
        return batch

    def _pixels(self, order: Order, device: torch.device) -> torch.Tensor:
        """It leaves its stream idle: torchvision's decoder would write over memory that queued work still reads."""
        files, trusted = order.files.split(order.lengths), order.trusted
        decoded = torchvision.io.decode_jpeg([files[at] for at in trusted], "RGB", device)
        halved = [each and device.type == "cuda" for each in order.halved]
        pixels = torch.empty((len(files), *order.form.shape()), dtype=torch.uint8, device=device)
        pixels[order.places] = own = order.own.to(device)
        pixels[trusted] = drawing.drawn(decoded, order.plans, halved)
        errors = (pixels[order.places].float() - own).abs().mean((1, 2, 3)).tolist()
        self._judge([error for at, error in zip(order.places, errors, strict=True) if at in trusted])
        return pixels

    def _handed(self, order: Order, pixels: torch.Tensor) -> torch.Tensor:
        models = self._training.models.all
        if not torch.is_grad_enabled() or (models and not any(each.module.training for each in models)):
            self.stop("a loader that the script evaluates on keeps Pillow's pixels")
            return order.form.of(order.by_pillow()).to(pixels.device)
        self._training.tally.acting.add(AXIS)
        if pixels.is_cuda:
            pixels.record_stream(torch.cuda.current_stream(pixels.device))
        return order.form.of(pixels)

    @contextlib.contextmanager
    def _aside(self) -> Any:
        if self._training.device != "cuda":
            yield torch.device("cpu")
            return
        self._stream = self._stream or torch.cuda.Stream(priority=-1)
        with torch.cuda.stream(self._stream):
            yield self._stream.device

    def _judge(self, errors: list[float]) -> None:
        self._errors += errors
        limit, mean = self.limit, statistics.fmean(self._errors)
        if mean >= limit or max(errors) >= _GROSS * limit:
            off = mean if mean >= limit else max(errors)
            raise StepAside(f"its pixels are {off:.1f} of 255 levels from Pillow's; --allow pixels permits more")
