"""How many batches each worker prepares ahead."""

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit
from scalesweep.trainables.levers import of_loader


def apply(run: Run, value: int) -> None:
    run.loaders.force("prefetch_factor", value)


def observe(run: Run) -> int | None:
    return of_loader(run, "prefetch_factor")


def paste(run: Run, sites: Sites, value: int) -> list[Edit]:
    return sites.in_loader(f"prefetch_factor={value}")
