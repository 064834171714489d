"""Serves a loader's own batches, in its own order, from a copy of a dataset that always gives the same samples."""

import functools
import random
import sys
import time
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from scalesweep.trainables import batches, chance, limits
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import APPLY, Edit, Unsupported
from scalesweep.trainables.resident import NotResidentError, ResidentDataset

_CHECKED, _CHECK_SECONDS = 8, 0.5  # batches of 8 that are read twice
_ALONE_SECONDS = 2  # a longer reading is shared among workers
_MOST = 8  # datasets, since a script may keep making new ones
_PLAIN = {"num_workers": 0, "pin_memory": False, "persistent_workers": False, "prefetch_factor": None, "timeout": 0}
_PASTE = """\
reading = dict(batch_size=256, num_workers=LOADER.num_workers, collate_fn=LOADER.collate_fn)
parts = list(torch.utils.data.DataLoader(LOADER.dataset, **reading))
held = {held}
LOADER = torch.utils.data.DataLoader(held, batch_size=None, sampler=LOADER.batch_sampler)"""
_PASTE_SAMPLES = """\
held = [LOADER.dataset[index] for index in range(len(LOADER.dataset))]
LOADER = torch.utils.data.DataLoader(held, batch_sampler=LOADER.batch_sampler, collate_fn=LOADER.collate_fn)"""


class _Cache(ResidentDataset):
    _ROOM = 0.4  # the rest is for what no trial has seen, such as validation

    def __len__(self) -> int:
        return self._rows

    def __getitems__(self, indices: list[int]) -> Any:
        return self._batch(torch.as_tensor(indices).to(self._device, non_blocking=True), indices)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])

    def matches(self, loader: DataLoader[Any], batches_checked: int) -> bool:
        with chance.kept():
            picks = [_pick(loader) for _ in range(batches_checked)]
            return len(loader.dataset) == len(self) and all(  # type: ignore[arg-type]
                batches.checksums(self.__getitems__(each), len(each))
                == batches.checksums(_read(loader, each), len(each))
                for each in picks
            )


def _pick(loader: DataLoader[Any]) -> list[int]:
    return random.SystemRandom().choices(range(len(loader.dataset)), k=8)  # type: ignore[arg-type]


def _read(loader: DataLoader[Any], indices: list[int]) -> Any:
    together = getattr(loader.dataset, "__getitems__", None)
    return loader.collate_fn(together(indices) if together else [loader.dataset[index] for index in indices])


def _examine(loader: DataLoader[Any], _: Any) -> float | str:
    """The seconds that reading all of the dataset would take, or why it must not be cached."""
    before, began, count = chance.states(), time.monotonic(), 0
    while count < _CHECKED and time.monotonic() - began < _CHECK_SECONDS:
        indices, count = _pick(loader), count + 1
        first, second = _read(loader, indices), _read(loader, indices)
        if not all(isinstance(leaf, torch.Tensor | str | int | float | None) for leaf in batches.leaves(first)):
            return "Its batches hold objects other than tensors, numbers and text."
        if batches.checksums(first, len(indices)) != batches.checksums(second, len(indices)):
            return "The same samples differ when read twice, so a cache would freeze their random augmentation."
        if chance.states().items() - before.items():
            return "Reading its samples draws random numbers, so a cache would freeze their random augmentation."
    if any(tensor.is_cuda for tensor in batches.tensors(first)):
        return 0.0  # no worker could read it
    return (time.monotonic() - began) / (16 * count) * len(loader.dataset)  # type: ignore[arg-type]


def _fill(loader: DataLoader[Any], device: torch.device) -> _Cache:
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) or loader.batch_sampler is None or hasattr(dataset, "set_epoch"):
        raise NotResidentError("Only a map-style dataset that is the same in every epoch can be cached.")
    # A dataset that is meant for workers may open files that they must not inherit.
    examine = functools.partial(_examine, loader)
    (seconds,) = DataLoader([0], None, num_workers=min(1, loader.num_workers), collate_fn=examine)  # type: ignore[arg-type]
    if isinstance(seconds, str):
        raise NotResidentError(seconds)
    print(f"scalesweep: caching {len(dataset):,} samples on {device}.", file=sys.stderr)  # type: ignore[arg-type]
    shared = loader.num_workers or seconds > _ALONE_SECONDS
    workers = max(loader.num_workers, limits.cores() // limits.local_ranks()) if shared else 0
    cache = _Cache(dataset, 1, device, collate=loader.collate_fn, workers=workers, rank=0, world_size=1)
    if not cache.matches(loader, _CHECKED // 2):
        raise NotResidentError("Its samples depend on the batch that they are in, or on what was read before.")
    return cache


def _as_it_is(batch: Any) -> Any:
    return batch


def apply(run: Run, place: str) -> None:
    device = torch.device(run.job.device if place == "device" else "cpu")
    held: list[tuple[Any, Any, _Cache | None]] = []  # by dataset and collate function
    validated: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()

    def validates_again(loader: DataLoader[Any]) -> bool:
        """Only in the real training: a trial would count the reading as a step's time."""
        if run.job.kind != APPLY or torch.is_grad_enabled() or len(held) >= _MOST:
            return False
        is_known = loader in validated
        validated.add(loader)
        return is_known

    def serve(loader: DataLoader[Any]) -> dict[str, Any]:
        known = [each for each in held if each[0] is loader.dataset and each[1] == loader.collate_fn]
        cache = known[0][2] if known else None
        is_early = run.steps.first_backward is None
        try:
            if not known and (is_early or validates_again(loader)):
                held.append((loader.dataset, loader.collate_fn, None))
                with run.loaders.unwatched(), chance.kept():
                    cache = _fill(loader, device if is_early else torch.device("cpu"))  # as the script gets them
                held[-1] = loader.dataset, loader.collate_fn, cache
            elif cache and not cache.matches(loader, 1):
                held[:] = [each for each in held if each[2] is not cache]
                raise NotResidentError("The script has changed it.")
        except (ValueError, MemoryError) as error:
            run.seen["not_cached"], cache = str(error), None
            print(f"scalesweep: a dataset is not cached. {error}", file=sys.stderr)
        return _PLAIN | {"dataset": cache, "collate_fn": _as_it_is} if cache else {}

    def check() -> None:
        dataset = getattr(run.passes.loader(), "dataset", None)
        if not isinstance(dataset, _Cache):
            raise Unsupported(f"The dataset cannot be cached. {run.seen.get('not_cached', 'It has no DataLoader.')}")
        run.seen["cache"] = place, dataset[0]

    if place != "none":
        run.loaders.on_iterate.append(serve)
        run.after_step[1].append(check)


def observe(run: Run) -> str | None:
    return run.seen.get("cache", ["none"])[0] if run.passes.current else None


def paste(run: Run, sites: Sites, place: str) -> list[Edit]:
    if "cache" not in run.seen:
        return []
    _, batch = run.seen["cache"]
    move = '.to("cuda")' if place == "device" and run.job.device == "cuda" else ""
    members = batch.values() if hasattr(batch, "keys") else batch
    if isinstance(batch, torch.Tensor):
        held = f"torch.cat(parts){move}"
    elif not batch or not all(isinstance(member, torch.Tensor) for member in members):
        return sites.after_loader(_PASTE_SAMPLES)
    elif hasattr(batch, "keys"):
        columns = f"{{key: torch.cat([part[key] for part in parts]){move} for key in parts[0]}}"
        held = f"torch.utils.data.StackDataset(**{columns})"
    else:
        held = f"torch.utils.data.TensorDataset(*(torch.cat(column){move} for column in zip(*parts)))"
    return sites.after_loader(_PASTE.format(held=held))
