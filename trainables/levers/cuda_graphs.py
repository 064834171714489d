"""Replays each model's forward and backward passes as CUDA graphs. The loss still runs in Python.

A capture belongs to one state of all that the model's code can reach, and is replayed only while that state holds.
A model that cannot be captured whole is split: its own code then runs, and its largest parts are captured in turn.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from scalesweep.trainables.graphs import recorder, recurrent, updates
from scalesweep.trainables.graphs.capture import Capture, WritesOtherwise
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training import batches, rerun
from scalesweep.trainables.training.model import Call, Layer, Model, Order
from scalesweep.trainables.training.reach import is_scalar
from scalesweep.trainables.training.snapshot import WHOLE, Snapshot, value_at
from scalesweep.trainables.training.tally import StepAside, reason
from scalesweep.trainables.training.training import Training

_AXIS = "cuda_graphs"
_MOST = 8  # captures in one state: one for each shape of input, and for each call that awaits its backward pass
_CALLS_PER_CAPTURE = 500  # after the first few, since a capture costs as much as some tens of steps
_MOST_KINDS = 64
_RARE, _OFTEN = 0.08, 64  # of the calls. A rarer kind, such as an epoch's last, is captured only after so many


@dataclass
class _Kind:
    """Calls that are alike in all that a graph would freeze."""

    captures: list[Capture] = field(default_factory=list)
    inside: set[str] = field(default_factory=set)  # the levers whose work is in its graphs
    calls: int = 1
    is_refused: bool = False


@dataclass
class _Notes:
    kinds: weakref.WeakKeyDictionary[Snapshot, dict[Any, _Kind]] = field(default_factory=weakref.WeakKeyDictionary)
    calls: int = 0
    captured: int = 0
    is_split: bool = False


def _signature(leaf: Any) -> Any:
    if type(leaf) is torch.Tensor and leaf.layout is torch.strided:
        return leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
    if is_scalar(leaf):
        return type(leaf), leaf
    if (members := batches.members(leaf)) is None:
        raise StepAside(f"the model is given a {type(leaf).__name__}, which a graph would freeze")
    return type(leaf), *members, *map(_signature, members.values())


def _left_there(holder: Any, key: Any) -> Any:
    """The model may ask whether its own last result is still there, or how many are."""
    if key is WHOLE:
        return isinstance(holder, list) and len(holder)
    return type(value_at(holder, key))


def _key(model: Model, state: Snapshot, args: Any, kwargs: Any) -> Any:
    """All that a graph would freeze, apart from the model's state."""
    device_type = model.device_type
    return (
        *map(_signature, args),
        (kwargs and _signature(kwargs)) or None,
        *itertools.starmap(_left_there, state.written or ()),
        *[mode() for mode in model.modes],
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        torch._C._get_deterministic_algorithms(),
        rerun.tf32(),
    )


def _add(model: Model, notes: _Notes, inner: Call, arguments: Any, state: Snapshot, kind: _Kind) -> Capture | None:
    counts = {each: sum(len(kind.captures) for kind in kinds.values()) for each, kinds in notes.kinds.items()}
    if notes.captured >= 2 * _MOST + notes.calls / _CALLS_PER_CAPTURE or counts[state] >= _MOST:
        return None
    if any(counts.values()) and not recorder.Recorder.has_room(model.device):
        for other in counts.keys() - {state}:
            del notes.kinds[other]
        if counts[state]:
            return None
    tensors = batches.tensors(arguments)
    if any(each.device != model.device for each in tensors):
        raise StepAside("one of the model's inputs is on the CPU")
    if rerun.is_sharded(model.inner) or model.has_peers:
        raise StepAside("the model's forward pass waits for other ranks")
    notes.captured += 1
    acting = set(model.tally.acting)
    model.tally.acting.clear()
    try:
        with model.tally.preparing():
            kind.captures.append(Capture(model, inner, arguments, state))
        kind.inside = set(model.tally.acting)
    finally:
        model.tally.acting = acting
    return kind.captures[-1]


def _notes(model: Model) -> _Notes:
    notes: _Notes = model.notes.get(_AXIS) or model.notes.setdefault(_AXIS, _Notes())
    return notes


def _is_worth_it(kind: _Kind, kinds: Iterable[_Kind]) -> bool:
    return kind.calls >= min(_OFTEN, _RARE * sum(each.calls for each in kinds))


def _find(model: Model, notes: _Notes, inner: Call, args: Any, kwargs: Any) -> Capture | None:
    state = model.state
    notes.calls += 1
    if state is None:
        raise StepAside("what the model reads in Python keeps changing")
    if torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled():
        return None
    if state.written is None:
        model.tally.is_warming = True
        return None
    key, kinds = _key(model, state, args, kwargs), notes.kinds.get(state) or notes.kinds.setdefault(state, {})
    if (kind := kinds.get(key)) is None:
        if len(kinds) == _MOST_KINDS:
            raise StepAside("the shapes of the model's input hardly repeat")
        kinds[key], model.tally.is_warming = _Kind(), True
        return None
    kind.calls += 1
    if kind.is_refused or not (kind.captures or _is_worth_it(kind, kinds.values())):
        return None
    try:
        capture: Capture | None
        for capture in kind.captures:
            if capture.is_rerun:
                raise StepAside("the script differentiates through some calls' gradients, or reads an activation's")
            if capture.variables and any(each.get(None) is not value for each, value in capture.variables.items()):
                return None
            if capture.user() is None:
                break
        else:
            capture = _add(model, notes, inner, (args, kwargs), state, kind)
    except WritesOtherwise:
        model.forget()
        model.tally.is_warming = True
        return None
    except Exception:
        kind.is_refused, kind.captures = True, []
        raise
    if capture:
        model.tally.acting |= kind.inside
    return capture


def _replayed(model: Model, whole: Model, notes: _Notes, inner: Call, args: Any, kwargs: Any) -> tuple[Any] | None:
    """The output, in a tuple. `model` is the `whole`, or one of its parts."""
    try:
        capture = _find(model, notes, inner, args, kwargs)
    except Exception as error:
        if whole.parts.inside(model.inner) and not rerun.is_sharded(model.inner):
            notes.is_split, model.tally.is_warming = True, True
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
        whole = self.whole
        if not (notes := _notes(part)).is_split:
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
        patches.enter_context(training.models.layered(Layer(_AXIS, Order.GRAPHS, _call, like=like, wraps_parts=True)))
        patches.add(training.steps.around_backward, functools.partial(_on_this_thread, training))
        for name in updates.KINDS:
            patches.around(sys.modules[f"torch.optim.{name}"], name)(updates.Updates(training.tally))


LEVER = Lever(Stage.MODEL, Promise.ROUNDING, install, lambda training: False)
