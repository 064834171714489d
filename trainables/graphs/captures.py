"""Finds the capture that fits a call, or makes it once such calls have come often enough."""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils import parametrize

from scalesweep.trainables.graphs import recorder
from scalesweep.trainables.graphs.capture import Capture, WritesOtherwise
from scalesweep.trainables.training import batches, rerun
from scalesweep.trainables.training.model import Call, Model
from scalesweep.trainables.training.parts import saves_otherwise
from scalesweep.trainables.training.reach import is_scalar
from scalesweep.trainables.training.snapshot import WHOLE, Snapshot, value_at
from scalesweep.trainables.training.tally import StepAside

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
class Captures:
    """Of one model, or one part."""

    kinds: weakref.WeakKeyDictionary[Snapshot, dict[Any, _Kind]] = field(default_factory=weakref.WeakKeyDictionary)
    calls: int = 0
    captured: int = 0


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


def _add(model: Model, kept: Captures, inner: Call, arguments: Any, state: Snapshot, kind: _Kind) -> Capture | None:
    counts = {each: sum(len(kind.captures) for kind in kinds.values()) for each, kinds in kept.kinds.items()}
    if kept.captured >= 2 * _MOST + kept.calls / _CALLS_PER_CAPTURE or counts[state] >= _MOST:
        return None
    if any(counts.values()) and not recorder.Recorder.has_room(model.device):
        for other in counts.keys() - {state}:
            del kept.kinds[other]
        if counts[state]:
            return None
    tensors = batches.tensors(arguments)
    if any(each.device != model.device for each in tensors):
        raise StepAside("one of the model's inputs is on the CPU")
    if rerun.is_sharded(model.inner) or model.has_peers:
        raise StepAside("the model's forward pass waits for other ranks")
    kept.captured += 1
    acting = set(model.tally.acting)
    model.tally.acting.clear()
    try:
        with model.tally.preparing():
            kind.captures.append(Capture(model, inner, arguments, state))
        kind.inside = set(model.tally.acting)
    finally:
        model.tally.acting = acting
    return kind.captures[-1]


def _is_worth_it(kind: _Kind, kinds: Iterable[_Kind]) -> bool:
    return kind.calls >= min(_OFTEN, _RARE * sum(each.calls for each in kinds))


def find(model: Model, kept: Captures, inner: Call, args: Any, kwargs: Any) -> Capture | None:
    """None if this call is to run as it is. Raises StepAside if it could never be replayed."""
    state = model.state
    kept.calls += 1
    if state is None:
        raise StepAside("what the model reads in Python keeps changing")
    if torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled() or parametrize._cache_enabled:
        return None
    if saves_otherwise():
        raise StepAside("the script has its own way of saving activations for the backward pass")
    if state.written is None:
        model.tally.is_warming = True
        return None
    key, kinds = _key(model, state, args, kwargs), kept.kinds.get(state) or kept.kinds.setdefault(state, {})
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
            capture = _add(model, kept, inner, (args, kwargs), state, kind)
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
