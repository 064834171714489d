"""Spares DDP its search for unused parameters at each step, which also lets it order its buckets for overlap.

torch's option of this name hangs or fails once a step uses other parameters. Here those that a pass has left out get
a gradient of minus zero afterwards. A sum keeps that sign only if every rank left them out, so no vote is needed.
"""

import weakref
from typing import Any

import torch
from torch import nn

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training import graph, rerun, wrappers
from scalesweep.trainables.training.training import Training

_AXIS = "static_graph"


def _searches(options: dict[str, Any]) -> bool:
    return bool(options.get("find_unused_parameters")) and not options.get("static_graph")


def _is_waiting(wrapper: Any) -> bool:
    try:
        wrapper._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def _make_up(wrapper: Any, losses: Any) -> None:
    used = set(map(id, graph.leaves(losses)))
    unused = [each for each in wrappers.weights(wrapper) if id(each) not in used]
    bare = [each for each in unused if each.grad is None]
    with rerun.muted(unused):
        torch.autograd.backward(unused, [torch.full_like(each, -0.0) for each in unused])
    are_unused = [(each.grad.signbit() & (each.grad == 0)).all() for each in bare if each.grad is not None]
    for weight, is_unused in zip(bare, torch.stack(are_unused).tolist() if bare else (), strict=True):
        if is_unused:
            weight.grad = None


def install(training: Training, on: bool, patches: Patches) -> None:
    changed: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def change(module: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
        if not _searches(options):
            return {}
        if wrappers.has_sparse_gradients(module) or any(each.is_complex() for each in module.parameters()):
            training.tally.aside(_AXIS, "the model has sparse or complex gradients")
            return {}
        changed.add(module)
        return {"find_unused_parameters": False}

    def backward(inner: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        inner(tensors, *args, **kwargs)
        for wrapper in training.wrappers.own:
            if wrapper.module in changed:
                training.tally.acting.add(_AXIS)
                if _is_waiting(wrapper):
                    _make_up(wrapper, tensors)

    if on:
        training.wrappers.change(patches, change)
        patches.add(training.steps.around_backward, backward)


def observe(training: Training) -> bool | None:
    return False if any(map(_searches, training.wrappers.own.values())) else None


LEVER = Lever(Stage.EXCHANGE, Promise.ROUNDING, install, observe)
