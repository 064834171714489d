"""Replays each model's forward and backward passes as CUDA graphs. The loss and the optimizer still run in Python.

A capture belongs to one state of all that the model's code can reach, and is replayed only while that state holds.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from scalesweep.trainables.graphs import recorder, recurrent
from scalesweep.trainables.graphs.capture import Capture, WritesOtherwise
from scalesweep.trainables.hooks.patcher import Patches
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
_MOST_KINDS = 256


@dataclass
class _Kind:
    """Calls that are alike in all that a graph would freeze."""

    captures: list[Capture] = field(default_factory=list)
    inside: set[str] = field(default_factory=set)  # the levers whose work is in its graphs
    is_refused: bool = False


@dataclass
class _Notes:
    kinds: weakref.WeakKeyDictionary[Snapshot, dict[Any, _Kind]] = field(default_factory=weakref.WeakKeyDictionary)
    allowance: float = 2 * _MOST


def _switches(device_type: str) -> tuple[Any, ...]:
    return (
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_cudnn_deterministic(),
        torch._C._get_cudnn_enabled(),
        *rerun.tf32(),
    )


def _signature(leaf: Any) -> Any:
    if type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested:
        return leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
    if is_scalar(leaf):
        return leaf
    raise StepAside(f"the model is given a {type(leaf).__name__}, which a graph would freeze")


def _key(model: Model, state: Snapshot, given: list[Any], kwargs: Any) -> Any:
    written = [
        len(at) if key is WHOLE and isinstance(at, list) else key is WHOLE or type(value_at(at, key))
        for at, key in state.written or ()
    ]
    return *map(_signature, given), *kwargs, *written, *_switches(model.device.type)


def _add(model: Model, notes: _Notes, inner: Call, arguments: Any, state: Snapshot, kind: _Kind) -> Capture | None:
    counts = {each: sum(len(kind.captures) for kind in kinds.values()) for each, kinds in notes.kinds.items()}
    if notes.allowance < 1 or counts[state] >= _MOST:
        return None
    if any(counts.values()) and not recorder.Recorder.has_room(model.device):
        for other in counts.keys() - {state}:
            del notes.kinds[other]
        if counts[state]:
            return None
    tensors = batches.tensors(arguments)
    if any(each.device != model.device for each in tensors):
        raise StepAside("one of the model's inputs is on the CPU")
    if rerun.is_sharded(model.inner) or rerun.has_peers(model.inner):
        raise StepAside("the model's forward pass waits for other ranks")
    notes.allowance -= 1
    acting = set(model.tally.acting)
    model.tally.acting.clear()
    try:
        kind.captures.append(Capture(model, inner, arguments, state))
        kind.inside = set(model.tally.acting)
    finally:
        model.tally.acting = acting
    return kind.captures[-1]


def _find(model: Model, inner: Call, args: Any, kwargs: Any, given: list[Any]) -> Capture | None:
    notes, state = model.notes.get(_AXIS) or model.notes.setdefault(_AXIS, _Notes()), model.state
    notes.allowance = min(2 * _MOST, notes.allowance + 1 / _CALLS_PER_CAPTURE)
    if state is None:
        raise StepAside("what the model reads in Python keeps changing")
    if state.written is None or torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled():
        return None
    key, kinds = _key(model, state, given, kwargs), notes.kinds.setdefault(state, {})
    if (kind := kinds.get(key)) is None:
        if len(kinds) < _MOST_KINDS:
            kinds[key] = _Kind()
        return None
    if kind.is_refused:
        return None
    try:
        if any(each.is_differentiated for each in kind.captures):
            raise StepAside("the script differentiates through the gradients of some calls")
        capture = next((each for each in kind.captures if each.user() is None), None)
        capture = capture or _add(model, notes, inner, (args, kwargs), state, kind)
    except WritesOtherwise:
        model.forget()
        return None
    except Exception:
        kind.is_refused, kind.captures = True, []
        raise
    if capture:
        model.tally.acting |= kind.inside
    return capture


def _call(model: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
    given, capture = batches.leaves((args, kwargs)), None
    try:
        if module is not model.inner:
            raise StepAside("DataParallel makes new replicas at each step")
        capture = _find(model, inner, args, kwargs, given)
    except Exception as error:
        model.tally.aside(_AXIS, reason(error))
    if capture is None:
        return inner(module, args, kwargs)
    model.tally.acting.add(_AXIS)
    return capture.replay((args, kwargs), [leaf for leaf in given if isinstance(leaf, torch.Tensor)])


def _with_dropout_apart(model: Model, inner: Call, *call: Any) -> Any:
    with recurrent.dropout_apart:
        return inner(*call)


def install(training: Training, on: bool, patches: Patches) -> None:
    if on:
        # A capture keeps its autograd graph, which compiled code that reuses saved tensors would refuse.
        patches.after_import("torch._functorch.config")(lambda config: rerun.keep_saved_tensors(config, patches))
        like = Layer(_AXIS, Order.LAYOUT, _with_dropout_apart)
        patches.enter_context(training.models.layered(Layer(_AXIS, Order.GRAPHS, _call, like=like)))


LEVER = Lever(Stage.MODEL, Promise.ROUNDING, install, lambda training: False)
