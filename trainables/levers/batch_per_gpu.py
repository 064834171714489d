"""The batch of each DataLoader that the script trains on."""

import weakref
from typing import Any

import torch
from torch.utils.data import BatchSampler

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, standing
from scalesweep.trainables.training import batches
from scalesweep.trainables.training.training import Training


def install(training: Training, size: int, patches: Patches) -> None:
    """Every loader starts with the new size, since a script may plan its schedule from the number of batches."""
    own: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    trained: weakref.WeakSet[Any] = weakref.WeakSet()

    def resize(arguments: dict[str, Any]) -> None:
        before = arguments.get("batch_size", 1)
        if type(sampler := arguments.get("batch_sampler")) is BatchSampler:
            own[arguments["self"]], sampler.batch_size = sampler.batch_size, size
        elif sampler is None and before and not batches.made_by(arguments.get("dataset"), before):
            own[arguments["self"]], arguments["batch_size"] = before, size

    def validates(loader: Any) -> bool:
        """Validation keeps the script's own batch, which its code may count on."""
        if any(loader.dataset is each.dataset for each in trained):
            return False
        modes = [model.module.training for model in training.models.all]
        return not torch.is_grad_enabled() or (training.steps.has_begun and bool(modes) and not any(modes))

    def choose(loader: Any) -> dict[str, Any]:
        if loader in own:
            _resize(loader, own[loader] if (is_held_out := validates(loader)) else size)
            if not is_held_out:
                trained.add(loader)
        return {}

    patches.callback(lambda: [_resize(loader, before) for loader, before in own.items()])
    patches.add(training.loaders.on_create, resize)
    patches.add(training.loaders.on_iterate, choose)
    standing(training, "batch_per_gpu", patches)


def _resize(loader: Any, size: int) -> int:
    loader.batch_sampler.batch_size = size
    vars(loader)["batch_size"] = loader.batch_size and size
    return size


LEVER = Lever(Stage.DATA, Promise.ALLOWED, install)
