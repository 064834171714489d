"""Serves a loader's batches from a dataset that is held whole, in pinned memory or on the card.

A sweep measures a `ResidentDataset`, which has an order of its own and freezes any augmentation. A real training must
keep both, so there the dataset is held as `cache` holds it.
"""

import itertools
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader

from scalesweep.trainables.data import cache
from scalesweep.trainables.data.resident import ResidentDataset
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.timing import limits
from scalesweep.trainables.training.loaders import Feed
from scalesweep.trainables.training.training import Training


def install(training: Training, place: str, patches: Patches) -> None:
    held: weakref.WeakKeyDictionary[Any, ResidentDataset | None] = weakref.WeakKeyDictionary()

    def serve(loader: DataLoader[Any], served: DataLoader[Any]) -> Feed | None:
        if loader not in held and not (training.steps.has_begun and held):  # validation keeps its loader
            held[loader] = _hold(training, served, place)
        if (resident := held.get(loader)) is None:
            return None
        feed = Feed(resident, {"data": place})
        feed.batches = zip(itertools.repeat(range(resident.batch_size)), resident)
        return feed

    if place != "loader" and training.guarded:
        cache.install("data", training, place, patches)
    elif place != "loader":
        patches.add(training.loaders.holders, serve)


def _hold(training: Training, loader: DataLoader[Any], place: str) -> ResidentDataset | None:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    try:
        if not size:
            raise ValueError("The loader makes its own batches, so they cannot be drawn from a tensor. Use a loader.")
        return ResidentDataset(
            loader.dataset,
            size,
            torch.device(training.device),
            pin_memory=place == "pinned",
            collate=loader.collate_fn,
            workers=limits.cores() // limits.local_ranks() if limits.cores() > 2 else 0,
            **training.shard,
        )
    except ValueError as error:
        training.tally.aside("data", str(error).rstrip("."))
        return None


LEVER = Lever(Stage.DATA, Promise.SAME, install)
