"""Batches to a step. Only the training's own loop can change that."""

from scalesweep.trainables.attach.run import Run


def observe(run: Run) -> int:
    return run.ledger.usual()[0]
