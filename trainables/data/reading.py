"""Reads given batches of a loader through torch's own iterators, and draws their indices as the script's would."""

import functools
import gc
import itertools
import multiprocessing
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, default_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from scalesweep.trainables.hooks.patcher import Function, around
from scalesweep.trainables.training import batches, chance
from scalesweep.trainables.training.loaders import Internal, consistent

_STARTED = "_scalesweep_started"


class _Part(Internal):
    indices: Iterator[Any]

    @property
    def _index_sampler(self) -> Iterator[Any]:
        return self.indices

    def check_worker_number_rationality(self) -> None:
        """The script was warned already, or did not choose the number."""


def iterator(
    loader: DataLoader[Any], indices: Iterator[Any], seed: torch.Tensor, fetch: Function | None = None, **changes: Any
) -> Any:
    """
    Args:
        seed: the state of the generator from which the workers are seeded.
        fetch: takes the place of each forked worker's fetch, and is given that first.
        changes: to the loader's attributes.
    """
    part = object.__new__(_Part)
    vars(part).update(vars(loader), indices=indices, generator=torch.Generator().set_state(seed), **changes)
    vars(part).update(consistent(vars(part)))
    if fetch:
        own = loader.worker_init_fn if loader.num_workers else None  # a loader without workers never calls it
        part.worker_init_fn = functools.partial(_begin, fetch, own)
        part.multiprocessing_context = multiprocessing.get_context("fork")
    return part._get_iterator()


def _begin(fetch: Function, own: Function | None, number: int) -> None:
    gc.freeze()  # or the worker would finalise the script's garbage, in the middle of a reading that is watched
    if opencv := sys.modules.get("cv2"):  # torch seeds NumPy's generator, but each fork would repeat this one
        opencv.setRNGSeed(torch.initial_seed() % 2**31)
    if own:
        own(number)
    around(_MapDatasetFetcher, "fetch")(fetch)


def begin(loader: DataLoader[Any], sampler: Any) -> tuple[Iterator[Any], torch.Tensor]:
    """A pass's indices, and its workers' seed. It draws from the generators just what the script's loader would."""
    indices, generator = iter(sampler), loader.generator or torch.default_generator
    seed = generator.get_state()
    if not (loader.persistent_workers and vars(loader).get(_STARTED)):
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    vars(loader)[_STARTED] = True
    if loader.num_workers:  # they are given their first indices at once
        indices = itertools.chain(list(itertools.islice(indices, 1)), indices)
    return indices, seed


def in_their_turn(loader: DataLoader[Any], indices: Iterator[Any]) -> Iterator[Any]:
    """For a pass without workers: a sampler is asked as far ahead as it is for the loader's own."""
    drawn = deque(itertools.islice(indices, loader.num_workers * (loader.prefetch_factor or 0)))

    def given() -> Iterator[Any]:
        for each in indices:
            drawn.append(each)
            yield drawn.popleft()
        yield from drawn

    return given() if drawn else indices


def counts_its_dataset(loader: DataLoader[Any]) -> bool:
    """Whether its indices are surely plain numbers below the dataset's length."""
    batched: Any = loader.batch_sampler
    if type(batched) is not BatchSampler:
        return False
    sampler: Any = batched.sampler
    return type(sampler) in (RandomSampler, SequentialSampler) and sampler.data_source is loader.dataset


def as_the_script_would(loader: DataLoader[Any], indices: Iterator[Any], seed: torch.Tensor) -> Iterator[Any]:
    """The rest of a pass, with each batch's indices."""
    ahead, given = itertools.tee(indices)
    made = iterator(loader, ahead, seed, persistent_workers=False)
    return ((each, batch) for batch, each in zip(made, given, strict=False))


def _is_one(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.layout is torch.strided and one.numel() > 0 and one.data_ptr() == other.data_ptr()


def writing_through(loader: DataLoader[Any], served: Iterator[Any]) -> Iterator[Any]:
    """Without workers, a batch may be the dataset's own memory. What the script writes to ours then goes there too."""
    if loader.num_workers or loader.collate_fn is default_collate:
        return served
    fetcher = _MapDatasetFetcher(loader.dataset, loader._auto_collation, loader.collate_fn, False)

    def versions(tensors: list[torch.Tensor]) -> list[int]:
        return [0 if each.is_inference() else each._version for each in tensors]

    def watched() -> Iterator[Any]:
        for indices, batch in served:
            before = versions(ours := batches.tensors(batch))
            yield indices, batch
            if versions(ours) != before:
                with chance.kept(), torch.no_grad():
                    first, second = (batches.tensors(fetcher.fetch(indices)) for _ in range(2))
                    trios = zip(ours, first, second, strict=False)
                    shared = [(new, own) for new, own, twin in trios if _is_one(own, twin)]
                    for new, own in shared:
                        own.copy_(new.reshape(own.shape))
                if not shared:
                    yield from served

    return watched()
