"""The training loader's worker processes."""

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.levers import of_loader


def apply(run: Run, value: int) -> None:
    run.loaders.force("workers", value)


def observe(run: Run) -> int | None:
    return of_loader(run, "workers")
