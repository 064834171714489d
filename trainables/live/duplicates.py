"""Finds ranks that train on the very same batches. Their samples count once."""

from typing import Any

import torch

from scalesweep.trainables.live.run import Run
from scalesweep.trainables.training import batches
from scalesweep.trainables.training.model import Model
from scalesweep.trainables.training.snapshot import checksum

_STEPS = 2


def watch(run: Run) -> None:
    """It compares what the models are given, since ranks may read different files by the same indices."""
    inputs: list[tuple[int, ...]] = []

    def note_calls(model: Model) -> None:
        inner = model.call

        def call(*args: Any, **kwargs: Any) -> Any:
            if run.iterations.steps < _STEPS and torch.is_grad_enabled():
                given = batches.reachable_tensors((args, kwargs))
                inputs.append(tuple(checksum(each.cpu()) for each in given if _is_plain(each)))
            return inner(*args, **kwargs)

        model.call = call

    def compare() -> None:
        copies = run.peers.gather(inputs).count(inputs)
        if copies > 1 and len(set(inputs)) > 1:  # one constant batch is a benchmark's stand-in for data
            run.figures["same_batch_ranks"] = copies
            run.flags.append("same_batches")

    run.models.on_new.append(note_calls)
    run.after_step[_STEPS].append(compare)


def _is_plain(tensor: torch.Tensor) -> bool:
    return not hasattr(tensor, "placements") and tensor.layout is torch.strided and not tensor.is_nested
