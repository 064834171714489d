"""Replays each model's forward and backward passes as CUDA graphs. The loss still runs in Python.

A capture belongs to one state of all that the model's code can reach, and is replayed only while that state holds.
A model that cannot be captured whole is split: its own code then runs, and its largest parts are captured in turn.
"""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch

from scalesweep.trainables.graphs import recurrent, updates
from scalesweep.trainables.graphs.captures import Captures, find
from scalesweep.trainables.graphs.evaluation import Evaluation
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training import batches, key_values, rerun
from scalesweep.trainables.training.model import Call, Layer, Model, Order
from scalesweep.trainables.training.tally import reason
from scalesweep.trainables.training.training import Training

_AXIS = "cuda_graphs"


@dataclass
class _Notes(Captures):
    is_split: bool = False
    evaluation: Evaluation | None = None


def _notes(model: Model) -> _Notes:
    notes: _Notes = model.notes.get(_AXIS) or model.notes.setdefault(_AXIS, _Notes())
    return notes


def _replayed(model: Model, whole: Model, notes: _Notes, inner: Call, args: Any, kwargs: Any) -> tuple[Any] | None:
    """The output, in a tuple. `model` is the `whole`, or one of its parts."""
    try:
        capture = find(model, notes, inner, args, kwargs)
    except Exception as error:
        if whole.parts.inside(model.inner) and not rerun.is_sharded(model.inner):
            notes.is_split, model.tally.is_warming, whole.is_proven = True, True, False
            notes.kinds.clear()
            model.tally.limit(_AXIS, f"captures only parts of the model: {reason(error)}")
        elif model is whole:
            model.tally.aside(_AXIS, reason(error))
        return None
    if capture is None:
        return None
    model.tally.acting.add(_AXIS)
    tensors = list(args) if capture.is_given_tensors else batches.tensors((args, kwargs))
    return (capture.replay((args, kwargs), tensors),)


@dataclass(frozen=True)
class _OfParts:
    whole: Model

    def __call__(self, part: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
        if _notes(part).is_split:
            return inner(module, args, kwargs)
        return key_values.apart(functools.partial(self._unsplit, part), inner, module, args, kwargs)

    def _unsplit(self, part: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
        whole, notes = self.whole, _notes(part)
        part.layers, part.modes = whole.layers, whole.modes
        with whole.parts.wrapped(self, is_on=False), part.known():
            if replayed := _replayed(part, whole, notes, inner, args, kwargs):
                return replayed[0]
            if not notes.is_split:
                return inner(module, args, kwargs)
        return inner(module, args, kwargs)


def _call(model: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
    if "_is_replica" in module.__dict__:
        model.tally.aside(_AXIS, "DataParallel makes new replicas at each step")
        return inner(module, args, kwargs)
    notes = model.notes.get(_AXIS) or _notes(model)
    if not notes.is_split and (replayed := _replayed(model, model, notes, inner, args, kwargs)):
        return replayed[0]
    with model.parts.wrapped(_OfParts(model), notes.is_split):
        return inner(module, args, kwargs)


def _evaluate(model: Model, args: Any, kwargs: Any) -> Any:
    notes = _notes(model)
    notes.evaluation = notes.evaluation or Evaluation(model)
    return notes.evaluation(args, kwargs)


def _with_dropout_apart(model: Model, inner: Call, *call: Any) -> Any:
    with recurrent.dropout_apart:
        return inner(*call)


def _on_this_thread(training: Training, backward: Function, *args: Any, **kwargs: Any) -> Any:
    """Handing a replay to the card's own thread, and being woken by that, takes longer than the replay."""
    if _AXIS not in training.tally.acting:
        return backward(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return backward(*args, **kwargs)


def install(training: Training, on: bool, patches: Patches) -> None:
    if on:
        # A capture keeps its autograd graph, which compiled code that reuses saved tensors would refuse.
        patches.after_import("torch._functorch.config")(lambda config: rerun.keep_saved_tensors(config, patches))
        like = Layer(_AXIS, Order.LAYOUT, _with_dropout_apart)
        layer = Layer(_AXIS, Order.GRAPHS, _call, like=like, wraps_parts=True, evaluate=_evaluate)
        patches.enter_context(training.models.layered(layer))
        patches.add(training.steps.around_backward, functools.partial(_on_this_thread, training))
        for name in updates.KINDS:
            patches.around(sys.modules[f"torch.optim.{name}"], name)(updates.Updates(training.tally))


LEVER = Lever(Stage.MODEL, Promise.ROUNDING, install, lambda training: False)
