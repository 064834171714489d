"""Keeps a dataset's images decoded, and resized where that is not random, as far as memory allows."""

import contextlib
import functools
import mmap
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from scalesweep.trainables.data import images, reading
from scalesweep.trainables.data.watch import Watch
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, standing
from scalesweep.trainables.timing import limits
from scalesweep.trainables.training.tally import StepAside, reason
from scalesweep.trainables.training.training import Training

_AXIS = "cache_images"
_ROOM = 0.4  # of the free memory, for each dataset in turn
_MOST = 4  # datasets, since a script may keep making new ones
_CHUNK = 16  # samples


def _read(store: images.Store, dataset: Any, indices: Any) -> dict[Any, images.Pixels]:
    store.noted = noted = dict[Any, images.Pixels]()
    for index in indices:
        with contextlib.suppress(Exception):  # the script meets it itself, in its turn
            dataset[index]
    return noted


def _steps_twice(store: images.Store, _: Function, fetcher: Any, indices: Any) -> list[Any]:
    return [{key: each.steps for key, each in _read(store, fetcher.dataset, indices).items()} for _ in range(2)]


class _Keep:
    """In each worker, which writes to a share of the arena. It returns None once that is full."""

    def __init__(self, store: images.Store) -> None:
        self._store, self._used = store, 0

    def __call__(self, _: Function, fetcher: Any, indices: Any) -> dict[Any, images.Pixels] | None:
        worker, arena, found = get_worker_info(), self._store.arenas[-1], dict[Any, images.Pixels]()
        assert worker
        share = len(arena) // worker.num_workers
        for key, pixels in _read(self._store, fetcher.dataset, indices).items():
            begin, self._used = worker.id * share + self._used, self._used + len(pixels.content)
            if self._used > share:
                return found or None
            arena[place := slice(begin, begin + len(pixels.content))] = pixels.content
            found[key] = pixels._replace(content=(len(self._store.arenas) - 1, place))
        return found


def _fill(store: images.Store, loader: DataLoader[Any]) -> None:
    def read(rows: range, fetch: Function, workers: int) -> Any:
        chunks = (list(rows[at : at + _CHUNK]) for at in range(0, len(rows), _CHUNK))
        options = {"num_workers": workers, "pin_memory": False, "persistent_workers": False}
        made = reading.iterator(loader, chunks, torch.default_generator.get_state(), fetch, **options)
        stack.callback(made._shutdown_workers)
        return made

    if isinstance(loader.dataset, IterableDataset):
        raise StepAside("a stream cannot be read ahead")
    watch, rows = Watch(loader, []), range(len(loader.dataset))  # type: ignore[arg-type]
    if not loader.num_workers:
        watch.require_visible(loader)
    if watch.reach.is_shared:
        raise StepAside("the dataset uses shared memory, which reading it ahead might change")
    with contextlib.ExitStack() as stack:
        store.resizes = True
        once, again = next(read(rows[:: max(1, len(rows) // _CHUNK)], functools.partial(_steps_twice, store), 1))
        if not once and not store.kept:
            raise StepAside(
                "the dataset decodes no images that Pillow converts or resizes, or OpenCV or torchvision reads"
            )
        if once:
            store.resizes = all(again.get(key, steps) == steps for key, steps in once.items())
            store.arenas.append(mmap.mmap(-1, int(_ROOM * limits.memory()[0] / limits.local_ranks())))
            for found in read(rows, _Keep(store), max(1, loader.num_workers, limits.cores() // limits.local_ranks())):
                if found is None:
                    break
                store.kept |= found


def install(training: Training, on: bool, patches: Patches) -> None:
    store, seen = images.Store(), list[weakref.ref[Any]]()

    def see(_: DataLoader[Any], loader: DataLoader[Any]) -> None:
        if len(seen) == _MOST or any(each() is loader.dataset for each in seen):
            return
        training.tally.cold_passes += 1
        try:
            seen.append(weakref.ref(loader.dataset))
            _fill(store, loader)
        except Exception as error:
            training.tally.aside(_AXIS, reason(error))
        if store.kept and _AXIS not in training.tally.standing:
            standing(training, _AXIS, patches)

    def serve_pillow(_: Any) -> None:
        from scalesweep.trainables.data import pillow  # which a script need not have

        pillow.serve(store, patches)

    if on:
        patches.after_import("PIL.ImageFile")(serve_pillow)
        patches.after_import("cv2")(lambda cv2: images.serve_opencv(store, cv2, patches))
        patches.after_import("torchvision.io")(lambda _: images.serve_torchvision(store, patches))
        patches.add(training.loaders.holders, see)


LEVER = Lever(Stage.DATA, Promise.SAME, install, lambda _: False)
