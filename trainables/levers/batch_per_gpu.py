"""The batch of each DataLoader that the script trains on."""

import weakref
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import ONE_PROCESS, Edit
from scalesweep.trainables.levers import of_loader


def apply(run: Run, size: int) -> None:
    """Every loader starts with the new size, since a script may plan its schedule from the number of batches."""
    if ONE_PROCESS in run.job.modes or run.job.settings["strategy"] == "dp":
        size *= run.job.settings["gpus"]
    own: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def resize(arguments: dict[str, Any]) -> None:
        if type(sampler := arguments.get("batch_sampler")) is BatchSampler:
            own[arguments["self"]], sampler.batch_size = sampler.batch_size, size
        elif sampler is None and arguments.get("batch_size", 1) is not None:
            own[arguments["self"]], arguments["batch_size"] = arguments.get("batch_size", 1), size

    def choose(loader: Any) -> dict[str, Any]:
        if loader in own:
            loader.batch_sampler.batch_size = own[loader] if _validates(run, loader) else size
            vars(loader)["batch_size"] = loader.batch_size and loader.batch_sampler.batch_size
        return {}

    run.loaders.on_create.append(resize)
    run.loaders.on_iterate.insert(0, choose)


def _validates(run: Run, loader: DataLoader[Any]) -> bool:
    """Validation keeps the script's own batch, which its code may count on."""
    if loader.dataset is getattr(run.passes.loader(), "dataset", None) or weakref.ref(loader) in run.passes.trained:
        return False
    if not torch.is_grad_enabled():
        return True
    trained = run.models.trained()
    return bool(trained) and not any(model.module.training for model in trained)


def observe(run: Run) -> int:
    of_loader(run, "batch_per_gpu")
    return run.ledger.usual()[1] // run.ledger.cards


def accepts(run: Run) -> bool:
    """A script that is told the global batch may cut it into passes of its own."""
    count, size = run.ledger.usual()
    return bool(count * size * run.job.settings["gpus"] == run.job.settings["global_batch"] * run.ledger.cards)


def paste(run: Run, sites: Sites, size: int) -> list[Edit]:
    return sites.in_loader(f"batch_size={size}")
