"""Batches to a step. Only the training's own loop can change that."""

from scalesweep.trainables.attach.run import Run


def observe(run: Run) -> int:
    return run.ledger.usual()[0]


def accepts(run: Run) -> bool:
    """A script may divide the count among its ranks, as nanoGPT does. The row then holds what it did."""
    return bool(run.ledger.usual()[0] * run.job.settings["gpus"] == run.job.settings["accumulate"])
