"""Replays a model's calls in eval mode without gradients, for as long as they give the very same bits."""

import itertools
import weakref
from typing import Any

import torch

from scalesweep.trainables.graphs import recorder
from scalesweep.trainables.graphs.capture import Capture
from scalesweep.trainables.graphs.captures import Captures, find
from scalesweep.trainables.training import batches, chance
from scalesweep.trainables.training.model import Model, roots
from scalesweep.trainables.training.snapshot import Snapshot
from scalesweep.trainables.training.tally import StepAside

_LEAST = 12  # modules. Fewer run sooner than their guard
_CHECKED = {0, 2**8, 2**12, 2**16}  # replays of a capture


class Evaluation:
    def __init__(self, trained: Model) -> None:
        """It has a `Model` of its own, with its own states and no lever inside."""
        self._model = Model(trained.inner, trained.device, trained.tally, guarded=True, is_whole=False)
        self._model.compiled = trained.compiled
        self._captures = Captures() if len(list(trained.inner.modules())) >= _LEAST else None  # None for good
        self._replays: weakref.WeakKeyDictionary[Capture, Any] = weakref.WeakKeyDictionary()

    def __call__(self, args: Any, kwargs: Any) -> Any:
        model = self._model
        if not self._captures or recorder.Recorder.is_recording():  # the script may make graphs of its own
            return model.plain(model.inner, args, kwargs)
        with model.known():
            try:
                if capture := self._find(self._captures, args, kwargs):
                    return capture.replay((args, kwargs), batches.tensors((args, kwargs)))
            except Exception:
                self._captures = None
            return model.plain(model.inner, args, kwargs)

    def _find(self, captures: Captures, args: Any, kwargs: Any) -> Capture | None:
        model, captured = self._model, captures.captured
        if model.state and model.state.written:
            raise StepAside("the model keeps records")
        with torch.inference_mode(False), torch.no_grad():  # a graph's tensors outlast the call
            capture = find(model, captures, model.plain, args, kwargs)
        if captures.captured != captured:
            model.tally.cold_passes += 1
            if not recorder.Recorder.has_room(model.device):
                raise StepAside("the training needs the memory")
        if capture and next(self._replays.setdefault(capture, itertools.count())) in _CHECKED:
            self._check(capture, args, kwargs)
        return capture

    def _check(self, capture: Capture, args: Any, kwargs: Any) -> None:
        model, generator = self._model, chance.of_device(self._model.device)
        state, given = Snapshot(roots(model.inner), model.device_type), batches.tensors((args, kwargs))
        with state.rewinding(generator):
            own = batches.leaves(batches.copied(model.plain(model.inner, args, kwargs)))
        with state.rewinding(generator):
            found = batches.leaves(batches.copied(capture.replay((args, kwargs), given)))
        for one, other in zip(own, found, strict=True):
            if not (torch.equal(one, other) if torch.is_tensor(one) else one == other):
                raise StepAside("a replay gives other bits")
