"""Where a workload's batches come from, epoch after epoch."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from scalesweep.trainables import batches
from scalesweep.trainables.job import Job, TrialError, Unsupported
from scalesweep.trainables.process import host
from scalesweep.trainables.resident import NotResidentError, ResidentDataset
from scalesweep.trainables.timing.window import Rhythm
from scalesweep.trainables.workload import Workload


class _Stream(IterableDataset[Any]):
    """Makes any iterable a dataset."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source)


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def _collate_pinnable(collate: Callable[[list[Any]], Any], samples: list[Any]) -> batches.Pinnable:
    return batches.Pinnable(collate(samples))


class Feed:
    def __init__(self, workload: Workload, job: Job, device: torch.device, rank: int, ranks: int) -> None:
        settings, dataset = job.settings, workload.dataset
        self._accumulate = settings["accumulate"]
        self.batch_size = settings["global_batch"] // self._accumulate // ranks
        self.pinned = device.type == "cuda" and (settings["pin_memory"] or settings["data"] == "pinned")
        self._sampler: DistributedSampler[Any] | None = None
        self._persistent = bool(settings["persistent_workers"])
        self._epochs = 0
        self._batches: Iterator[Any] = iter(())
        self._fresh = False
        self._correction = 0.0
        if not is_iterable(dataset) and len(dataset) < self.batch_size * ranks:
            raise TrialError(
                f"The dataset has {len(dataset)} samples, fewer than one batch of {self.batch_size * ranks}. "
                "Use a smaller batch or more data."
            )
        self._source: Any
        if settings["data"] == "loader":
            self._source = self._loader(workload, job, rank, ranks)
        else:
            try:
                self._source = ResidentDataset(
                    _Stream(dataset) if is_iterable(dataset) else dataset,
                    self.batch_size,
                    device,
                    pin_memory=settings["data"] == "pinned",
                    collate=workload.collate,
                    workers=host.cores() // host.local_ranks() if host.cores() > 2 else 0,
                )
            except NotResidentError as error:
                raise Unsupported(f"data={settings['data']}: {error}") from None
        workers = settings["workers"] if settings["data"] == "loader" else 0
        epoch = None if is_iterable(dataset) else len(self._source) / self._accumulate
        self.rhythm = Rhythm(workers // math.gcd(workers, self._accumulate), epoch)

    def _loader(self, workload: Workload, job: Job, rank: int, ranks: int) -> DataLoader[Any]:
        settings, dataset = job.settings, workload.dataset
        if not is_iterable(dataset):
            self._sampler = DistributedSampler(dataset, ranks, rank, drop_last=True)
        elif not isinstance(dataset, IterableDataset):
            dataset = _Stream(dataset)
        collate = workload.collate or batches.collate
        return DataLoader(
            dataset,
            self.batch_size,
            sampler=self._sampler,
            drop_last=True,
            collate_fn=functools.partial(_collate_pinnable, collate) if self.pinned else collate,
            num_workers=settings["workers"],
            pin_memory=self.pinned,
            persistent_workers=self._persistent and settings["workers"] > 0,
            prefetch_factor=settings["prefetch_factor"] if settings["workers"] else None,
        )

    def next(self) -> tuple[Any, float, bool]:
        """A batch, the seconds it took, and whether it begins an epoch."""
        began = time.monotonic()
        try:
            batch = next(self._batches)
        except StopIteration:
            self._begin_epoch()
            batch = next(self._batches, None)
            if batch is None:
                raise TrialError(
                    f"An epoch of the dataset gave less than one batch of {self.batch_size} per worker. Use a smaller "
                    "batch or more data; a generator must be wrapped in an IterableDataset to be read again."
                ) from None
        wait = max(0.0, time.monotonic() - began + self._correction)
        first, self._fresh, self._correction = self._fresh, False, 0.0
        return batch.batch if isinstance(batch, batches.Pinnable) else batch, wait, first

    def _begin_epoch(self) -> None:
        if self._sampler:
            self._sampler.set_epoch(self._epochs)
        self._epochs += 1
        self._batches, self._fresh = iter(self._source), True

    def restart(self, wait_for_device: Callable[[], None]) -> None:
        """Begins a new epoch now, dropping what was prefetched.

        The next wait is made to read as at a true epoch's end. There the workers have no batches to finish first,
        and kernels still queued hide part of the delay.
        """
        began = time.monotonic()
        wait_for_device()
        idle = time.monotonic()
        self._batches = iter(())
        stopped = time.monotonic()
        self._begin_epoch()
        start_s = 0.0 if self._persistent else time.monotonic() - stopped
        self._correction = start_s + min(start_s, stopped - idle) - (idle - began)

    def close(self) -> None:
        """Ends the workers, so that they do not compete with a probe."""
        self._batches = iter(())
        if isinstance(self._source, DataLoader):
            self._source = None
