"""Sees whether each step reads its loss. Only the training's own loop can change that."""

from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.live.run import Run


def count(run: Run, seen: dict[str, Any]) -> None:
    """In the third step alone: scripts log their first, and optimizers call `item` too often to go on."""
    counters = {id(value) for each in run.steps.optimizers for state in each.state.values() for value in state.values()}
    seen["read_loss"], patches = False, Patches()

    def noted(original: Function, tensor: torch.Tensor, *args: Any) -> Any:
        if tensor.is_floating_point() and tensor.device == run.clock.device and id(tensor) not in counters:
            seen["read_loss"] |= tensor.grad_fn is not None or not (run.steps.is_scaling or run.steps.is_in_backward)
        return original(tensor, *args)

    for name in ("item", "tolist", "__float__", "__format__"):
        patches.around(torch.Tensor, name)(noted)
    run.after_step[3].append(patches.close)
