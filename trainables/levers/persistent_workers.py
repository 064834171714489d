"""Whether the loader's workers outlive an epoch."""

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.levers import of_loader


def apply(run: Run, value: bool) -> None:
    run.loaders.force("persistent_workers", value)


def observe(run: Run) -> bool | None:
    return of_loader(run, "persistent_workers")
