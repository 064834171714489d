"""Serves a loader's batches with other workers than its own, for as long as they are the batches it would give.

A worker has a copy of the dataset, and works ahead. So each batch comes with what it was made from, and is handed
over only if that is still so, and if making it changed nothing.
"""

import contextlib
import copy
import functools
import itertools
import multiprocessing
import pickle
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from scalesweep.trainables.data import albumented, reading
from scalesweep.trainables.data.watch import Files, Watch, for_each_batch, have_not_changed, note_files
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import batches, chance
from scalesweep.trainables.training.loaders import Feed, settings_of
from scalesweep.trainables.training.reach import Reach
from scalesweep.trainables.training.snapshot import Snapshot, checksum
from scalesweep.trainables.training.tally import StepAside, reason
from scalesweep.trainables.training.training import Training
from scalesweep.trainables.vocabulary.axes import LOADER_ATTRIBUTES

_RESTARTS = 3  # in one pass, after changes to the dataset
_MOST_FORESEEN = 200_000  # batches
_DRAW_AT_THE_START = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, range),
)


@dataclass
class _Parcel:
    batch: Any = None
    rows: list[Any] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    objection: str | None = None

    def pin_memory(self) -> "_Parcel":
        self.batch = pin_memory(self.batch)
        return self


class _Fetch:
    """In each worker."""

    def __init__(self, watch: Watch, loader: DataLoader[Any]) -> None:
        self._watch, self._has_own = watch, bool(loader.num_workers)
        self._files: Any = None

    def __call__(self, original: Function, fetcher: Any, indices: Any) -> _Parcel:
        is_first, watch = self._files is None, self._watch
        self._files = self._files or (dict if self._has_own else note_files(hdf5=True))
        rows = [] if self._has_own else watch.rows(indices)
        with contextlib.nullcontext() if self._has_own else albumented.independent():
            parcel = _Parcel(original(fetcher, indices), rows, self._files())
        if is_first:  # or the queue would drop it, and the training wait for ever
            pickle.dumps([leaf for leaf in batches.leaves(parcel.batch) if not isinstance(leaf, torch.Tensor)])
        if is_first and (self._has_own or watch.is_only_patched()):  # its own workers would open their files now too
            watch.renew([fetcher.dataset, fetcher.collate_fn])
        if not watch.holds(not self._has_own) or (not self._has_own and watch.rows(indices) != rows):
            return _Parcel(objection="reading the dataset changes it, as a generator or a record of its own does")
        return parcel


@dataclass
class _Pool:
    iterator: Any
    watch: Watch
    tables: list[int]


@dataclass
class _Kept:
    """For one loader."""

    idle: list[_Pool] = field(default_factory=list)  # a pass inside another needs workers of its own
    watch: Watch | None = None
    wanted: dict[str, Any] = field(default_factory=dict)
    functions: tuple[Any, ...] = ()  # the loader's, when the watch began
    is_refused: bool = False


class _Iteration:
    def __init__(self, training: Training, loader: DataLoader[Any], kept: _Kept, changes: dict[str, Any]) -> None:
        self._training, self._loader, self._kept, self._changes = training, loader, kept, changes
        self._axes = _axes(changes)
        self._has_own = bool(loader.num_workers)
        self._persists = changes.get("persistent_workers", loader.persistent_workers)
        began, self._watch = time.monotonic(), self._current_watch()
        self._checking_s = time.monotonic() - began
        sampler = loader._index_sampler
        self._foreseen = None if self._has_own or _is_known(loader) else _foresee(loader, sampler)
        self._indices, self._seed = reading.begin(loader, sampler)
        is_lazy = not self._has_own and type(sampler) is data.BatchSampler and not sampler.drop_last
        self._size = sampler.batch_size if is_lazy else None  # which such a sampler reads anew for each batch

    def _current_watch(self) -> Watch:
        loader, kept = self._loader, self._kept
        functions = loader.collate_fn, loader.worker_init_fn
        if kept.watch and (loader.persistent_workers or (functions == kept.functions and kept.watch.holds())):
            return kept.watch  # persistent workers of the script's own would see no change
        kept.idle.clear()
        kept.functions = functions
        if self._has_own:
            watch = Watch(loader, [loader.collate_fn, loader.worker_init_fn])
            if (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
                raise StepAside("the loader's workers are not forked")
            if watch.reach.has_generator and not loader.worker_init_fn:
                raise StepAside("each worker repeats the numbers of the dataset's own generator")
            if self._persists and not loader.persistent_workers:
                watch.require_visible(loader)
        else:
            watch = for_each_batch(loader, [loader.collate_fn])
            if watch.reach.is_shared:
                raise StepAside("the dataset uses shared memory, which workers would write to ahead of time")
        kept.watch = watch
        return watch

    def _start(self, indices: Iterator[Any]) -> _Pool:
        loader, idle, began = self._loader, self._kept.idle, time.monotonic()
        tables = self._watch.tables() if self._has_own and self._persists and not loader.persistent_workers else []
        self._checking_s += time.monotonic() - began
        if idle and (pool := idle.pop()).tables == tables:
            pool.iterator._index_sampler = indices
            pool.iterator._reset(loader)
            return pool
        iterator = reading.iterator(loader, indices, self._seed, _Fetch(self._watch, loader), **self._changes)
        return _Pool(iterator, self._watch, tables)

    def batches(self, feed: Feed) -> Iterator[Any]:
        """Its first item only says that the workers have been started."""
        indices, pool = self._launch(self._indices, 0, feed)
        restarts = 0
        try:
            yield None
            for served in itertools.count():
                if self._size and self._size != (sampler := self._loader._index_sampler).batch_size:
                    indices, self._size, self._kept.watch = _rebatched(indices, sampler), sampler.batch_size, None
                if (wanted := next(indices, self)) is self:
                    return
                while pool and (parcel := self._take(pool, wanted, served)) is None:
                    pool.iterator._shutdown_workers()  # left to the collector, each worker would hold us up for 5 s
                    pool, indices, restarts = None, itertools.chain([wanted], indices), restarts + 1
                    if self._may_restart(restarts):
                        indices, pool = self._launch(indices, served, feed)
                    wanted = next(indices)
                if not pool or not parcel:
                    break
                self._training.tally.acting.update(self._axes)
                yield wanted, parcel.batch
        finally:
            if pool and self._persists and pool.watch is self._kept.watch:
                self._kept.idle.append(pool)
        feed.settings.update(settings_of(self._loader))
        yield from reading.as_the_script_would(self._loader, itertools.chain([wanted], indices), self._seed)

    def _launch(self, indices: Iterator[Any], served: int, feed: Feed) -> tuple[Iterator[Any], _Pool | None]:
        ahead, indices = (iter(self._foreseen[served:]), indices) if self._foreseen else itertools.tee(indices)
        if served:  # or new workers would repeat the random numbers of the old
            self._seed = torch.Generator().manual_seed(checksum(self._seed)).get_state()
        with self._refusing():
            self._watch = self._current_watch() if self._kept.watch is None else self._watch
            pool = self._start(ahead)
            feed._workers, feed.checking_s = pool.iterator._workers, self._checking_s
            return indices, pool
        return indices, None

    def _may_restart(self, restarts: int) -> bool:
        self._kept.watch = None
        if restarts > _RESTARTS:
            _aside(self._training, self._axes, "the script keeps changing the dataset between steps")
        return restarts <= _RESTARTS and not self._kept.is_refused and self._is_wanted()

    def _is_wanted(self) -> bool:
        return self._training.loaders.wanted == self._kept.wanted

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """An error of the dataset's own is raised again when the script's loader reads the batch."""
        try:
            yield
        except Exception as error:
            self._kept.is_refused = True
            _aside(self._training, self._axes, reason(error))

    def _take(self, pool: _Pool, wanted: Any, served: int) -> _Parcel | None:
        """None if the workers' batch may not be the one that the script's loader would make now."""
        with self._refusing():
            if self._foreseen and pickle.dumps(self._foreseen[served : served + 1]) != pickle.dumps([wanted]):
                raise StepAside("the sampler follows the training, so its batches cannot be read ahead")
            if not self._is_wanted() or not (self._has_own or self._kept.watch):
                return None
            parcel, watch = next(pool.iterator), self._watch
            if not (self._has_own or watch.holds()):
                return None
            if parcel.objection:
                raise StepAside(parcel.objection)
            if self._has_own or (watch.rows(wanted) == parcel.rows and have_not_changed(parcel.files)):
                return parcel
        return None


def _rebatched(drawn: Iterator[Any], sampler: Any) -> Iterator[Any]:
    """Batches that were drawn ahead, at the size that the sampler has when each is asked for."""
    rest = itertools.chain.from_iterable(drawn)
    return iter(lambda: list(itertools.islice(rest, sampler.batch_size)), [])


def _is_known(loader: DataLoader[Any]) -> bool:
    """Whether its sampler is one of torch's, which make all their draws at the start of a pass."""
    batched = loader.batch_sampler
    if batched is not None and type(batched) is not data.BatchSampler:
        return False
    return type(loader.sampler if batched is None else batched.sampler) in _DRAW_AT_THE_START


def _foresee(loader: DataLoader[Any], sampler: Any) -> list[Any]:
    """What the script's own sampler will most likely draw. It is still asked for each batch in its turn."""
    own = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    state = Snapshot([own], lengths=[len(loader.dataset)])  # type: ignore[arg-type]
    if state.reach.opaque or len(loader) > _MOST_FORESEEN:
        raise StepAside("the sampler's batches cannot be known ahead")
    with state.rewinding(), chance.kept(loader.generator):
        indices, _ = reading.begin(loader, sampler)
        return [copy.copy(each) for each in itertools.islice(indices, len(loader))]


def _axes(changes: dict[str, Any]) -> list[str]:
    return [axis for axis, name in LOADER_ATTRIBUTES.items() if name in changes]


def _aside(training: Training, axes: list[str], why: str) -> None:
    for axis in axes:
        training.tally.aside(axis, why)


def _unchecked(training: Training, loader: DataLoader[Any], changes: dict[str, Any]) -> Feed:
    """For changes that cannot alter a batch, and for streams, which cannot be taken up again in the middle."""
    feed, axes = Feed(loader, settings_of(loader, **changes)), _axes(changes)
    served = training.loaders.copy(loader, changes)
    if served.persistent_workers and served._iterator:
        served._iterator._reset(served)
    source = (served.persistent_workers and served._iterator) or served._get_iterator()
    served._iterator = source if served.persistent_workers else None

    def noted() -> Iterator[Any]:
        for batch in source:
            training.tally.acting.update(axes)
            yield None, batch

    feed.batches = noted()
    return feed


def _require_split(training: Training, loader: DataLoader[Any]) -> None:
    if not training.may_split(type(loader.dataset)) or "get_worker_info" not in Reach([loader.dataset]).called:
        raise StepAside("workers would repeat a stream's samples, or give them in another order")


def _serve(training: Training, loader: DataLoader[Any], served: DataLoader[Any]) -> Feed | None:
    wanted = training.loaders.wanted
    kept = training.loaders.kept.get(loader)
    if kept is None or kept.wanted != wanted:
        kept = training.loaders.kept[loader] = _Kept(wanted=dict(wanted))
    changes = {name: value for name, value in wanted.items() if getattr(served, name) != value}
    count = changes.get("num_workers", served.num_workers)
    if not count:
        changes = {name: value for name, value in changes.items() if name in ("num_workers", "pin_memory")}
    if kept.is_refused or not changes:
        return None
    try:
        if isinstance(served.dataset, IterableDataset):
            if "num_workers" in changes:
                _require_split(training, served)
            if changes.pop("persistent_workers", None):
                training.tally.aside("persistent_workers", "a change to a stream cannot be seen")
        elif not count and served.num_workers and served.worker_init_fn:
            raise StepAside("the dataset counts on `worker_init_fn`")
        elif count and changes.keys() & {"num_workers", "persistent_workers"}:
            feed = Feed(served, settings_of(served, **changes))
            feed.batches = _Iteration(training, served, kept, changes).batches(weakref.proxy(feed))
            next(feed.batches)
            feed.batches = reading.writing_through(served, feed.batches)
            return feed
        return _unchecked(training, served, changes)
    except Exception as error:
        kept.is_refused = True
        _aside(training, _axes(changes), reason(error))
        return None


def install(axis: str, training: Training, value: Any, patches: Patches) -> None:
    """Of any of the four axes that are a DataLoader's own arguments."""
    loaders, name = training.loaders, LOADER_ATTRIBUTES[axis]
    patches.callback(loaders.kept.clear)
    patches.callback(loaders.wanted.pop, name)
    loaders.wanted[name] = value
    if training.guarded:
        patches.add(loaders.readers, functools.partial(_serve, training))
    else:
        patches.add(loaders.on_iterate, lambda loader: {name: value})
