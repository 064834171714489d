"""A workload's training: a plain loop, watched and changed from outside as any script is."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from scalesweep.trainables.levers.precision import autocast
from scalesweep.trainables.training import batches
from scalesweep.trainables.vocabulary.job import Job, TooLarge, TrialError
from scalesweep.trainables.workloads import strategies
from scalesweep.trainables.workloads.workload import Workload


def train(workload: Workload, job: Job, devices: list[torch.device], rank: int, ranks: int) -> NoReturn:
    settings, device = job.settings, devices[0]
    if not any(parameter.requires_grad for parameter in workload.model.parameters()):
        raise TrialError("The model has no trainable parameters. Unfreeze some.")
    model = strategies.distribute(workload.model.train(), job, devices)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = workload.optimizer(trainable) if workload.optimizer else torch.optim.SGD(trainable, lr=1e-3)
    accumulate = settings["accumulate"]
    pinned = device.type == "cuda" and (settings["pin_memory"] or settings["data"] == "pinned")
    source = _epochs(workload, settings["global_batch"] // accumulate // ranks, rank, ranks, pinned)

    while True:
        for number in range(1, accumulate + 1):
            with contextlib.nullcontext() if number == accumulate else strategies.keep_gradients(model):
                batch = batches.to_device(next(source), device, pinned)
                if number == 1:  # freed any sooner, they let malloc shrink the heap at every step on CPU
                    optimizer.zero_grad()
                with autocast(settings["precision"], device.type):
                    loss = _scalar(workload.loss(model, batch))
                (loss / accumulate if accumulate > 1 else loss).backward()
        optimizer.step()
        if settings["read_loss"]:
            loss.item()


def _scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise TrialError(f"The Workload's loss returned a {type(loss).__name__}. Return a scalar tensor.")
    return loss.mean() if loss.dim() else loss  # DataParallel gathers one from each card


class _Stream(IterableDataset[Any]):
    """Makes any iterable a dataset."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source)


def _collate_pinnable(collate: Callable[[list[Any]], Any], samples: list[Any]) -> batches.Pinnable:
    return batches.Pinnable(collate(samples))


def _epochs(workload: Workload, size: int, rank: int, ranks: int, pinned: bool) -> Iterator[Any]:
    dataset, collate = workload.dataset, workload.collate or batches.collate
    sampler: DistributedSampler[Any] | None = None
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        dataset = _Stream(dataset)
    elif len(dataset) < size * ranks:
        raise TooLarge(
            f"The dataset has {len(dataset)} samples, fewer than one batch of {size * ranks}. "
            "Use a smaller batch or more data."
        )
    else:
        sampler = DistributedSampler(dataset, ranks, rank, drop_last=True)
    collate = functools.partial(_collate_pinnable, collate) if pinned else collate
    loader = DataLoader(dataset, size, sampler=sampler, drop_last=True, collate_fn=collate)
    for epoch in itertools.count():
        if sampler:
            sampler.set_epoch(epoch)
        batch = None
        for batch in loader:
            yield batch.batch if pinned else batch
        if batch is None:
            raise TooLarge(
                f"An epoch of the dataset gave less than one batch of {size} per worker. Use a smaller "
                "batch or more data; a generator must be wrapped in an IterableDataset to be read again."
            )
