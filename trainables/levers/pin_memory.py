"""Whether the loader pins its batches."""

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit
from scalesweep.trainables.levers import of_loader


def apply(run: Run, value: bool) -> None:
    run.loaders.force("pin_memory", value)


def observe(run: Run) -> bool | None:
    return of_loader(run, "pin_memory")


def paste(run: Run, sites: Sites, value: bool) -> list[Edit]:
    return sites.in_loader(f"pin_memory={value}")
