"""The batch of each DataLoader that the script makes."""

from typing import Any

from torch.utils.data import BatchSampler

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import ONE_PROCESS, Edit
from scalesweep.trainables.levers import of_loader


def apply(run: Run, size: int) -> None:
    if ONE_PROCESS in run.job.modes or run.job.settings["strategy"] == "dp":
        size *= run.job.settings["gpus"]

    def resize(arguments: dict[str, Any]) -> None:
        if type(sampler := arguments.get("batch_sampler")) is BatchSampler:
            sampler.batch_size = size
        elif sampler is None and arguments.get("batch_size", 1) is not None:
            arguments["batch_size"] = size

    run.loaders.on_create.append(resize)


def observe(run: Run) -> int:
    of_loader(run, "batch_per_gpu")
    return run.ledger.usual()[1] // run.ledger.cards


def accepts(run: Run) -> bool:
    """A script that is told the global batch may cut it into passes of its own."""
    count, size = run.ledger.usual()
    return bool(count * size * run.job.settings["gpus"] == run.job.settings["global_batch"] * run.ledger.cards)


def paste(run: Run, sites: Sites, size: int) -> list[Edit]:
    return sites.in_loader(f"batch_size={size}")
