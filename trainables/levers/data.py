"""Serves a loader's batches from a dataset that is held whole, in pinned memory or on the card."""

import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader

from scalesweep.trainables import limits
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.job import Unsupported
from scalesweep.trainables.levers import of_loader
from scalesweep.trainables.resident import NotResidentError, ResidentDataset


def apply(run: Run, place: str) -> None:
    held: weakref.WeakKeyDictionary[Any, ResidentDataset | str] = weakref.WeakKeyDictionary()  # or why not

    def resident(loader: DataLoader[Any]) -> tuple[str, ResidentDataset] | None:
        current = run.passes.current
        if loader not in held and (current is None or current.identity() is None):  # validation keeps its loader
            held[loader] = _hold(run, loader, place)
        return (place, found) if isinstance(found := held.get(loader), ResidentDataset) else None

    def check() -> None:
        if (loader := run.passes.loader()) is not None and isinstance(reason := held.get(loader), str):
            raise Unsupported(f"data={place}: {reason}")

    if place != "loader":
        run.loaders.resident = resident
        run.after_step[1].append(check)


def _hold(run: Run, loader: DataLoader[Any], place: str) -> ResidentDataset | str:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if not size:
        return "The loader makes its own batches, so they cannot be drawn from a tensor. Use a loader."
    try:
        return ResidentDataset(
            loader.dataset,
            size,
            torch.device(run.job.device),
            pin_memory=place == "pinned",
            collate=loader.collate_fn,
            workers=limits.cores() // limits.local_ranks() if limits.cores() > 2 else 0,
            **run.peers.shard(),
        )
    except MemoryError as error:
        run.abort(error)
    except (NotResidentError, ValueError) as error:
        return str(error)


def observe(run: Run) -> str | None:
    return of_loader(run, "data")
