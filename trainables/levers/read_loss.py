"""Whether each step reads its loss. Only the training's own loop can change that."""

from typing import Any

import torch

from scalesweep.trainables.attach.run import Run

_READERS = ("item", "tolist", "__float__", "__format__")


def watch(run: Run) -> None:
    """Counts in the third step alone: scripts log their first, and optimizers call `item` too often to go on."""
    if run.job.command and run.job.asked("read_loss") is not None:
        run.after_step[2].append(lambda: _count(run))


def _count(run: Run) -> None:
    plain = {name: getattr(torch.Tensor, name) for name in _READERS}
    counters = {id(value) for each in run.steps.optimizers for state in each.state.values() for value in state.values()}
    run.seen["read_loss"] = False

    def noting(read: Any) -> Any:
        def noted(tensor: torch.Tensor, *args: Any) -> Any:
            if tensor.is_floating_point() and tensor.device == run.clock.device and id(tensor) not in counters:
                run.seen["read_loss"] |= tensor.grad_fn is not None or not run.steps.is_scaling
            return read(tensor, *args)

        return noted

    def restore() -> None:
        for name, read in plain.items():
            setattr(torch.Tensor, name, read)

    for name, read in plain.items():
        setattr(torch.Tensor, name, noting(read))
    run.after_step[3].append(restore)


def observe(run: Run) -> bool | None:
    return run.job.settings["read_loss"] if run.job.workload else run.seen.get("read_loss")
