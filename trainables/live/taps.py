"""Times each fetch from the training's DataLoaders, and can restart or replace their source."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from scalesweep.trainables.hooks.patcher import Function, around, assign
from scalesweep.trainables.live import endless, sizes
from scalesweep.trainables.live.iterations import Iteration, Iterations
from scalesweep.trainables.training import batches, origins
from scalesweep.trainables.training.loaders import Feed, Loaders, settings_of

_MAIN_THREAD = threading.main_thread().ident


class Taps:
    def __init__(self, iterations: Iterations, loaders: Loaders) -> None:
        self.iterations, self.loaders = iterations, loaders
        self.on_first_iteration: Callable[[], None] = lambda: None
        self.on_short_epoch: Callable[[], None] = lambda: None
        self.replay: Callable[[Tap], tuple[Any, int]] | None = None  # serves the training's fetches instead
        self.drain = False
        self.opened = 0  # passes
        self._kinds: set[type] = set()  # of loaders that may be endless

    def watch(self) -> None:
        @around(DataLoader, "__iter__")
        def iterate(original: Function, loader: DataLoader[Any]) -> Any:
            if get_worker_info():
                return original(loader)
            if endless.repeats(loader):
                return endless.iterator(loader, original, self.loaders.adjusted)
            return Tap(self, loader, original)

        @around(DataLoader, "_get_iterator")
        def start(original: Function, loader: DataLoader[Any]) -> Any:
            return endless.iterator(loader, original) if endless.repeats(loader) else original(loader)

        @around(DataLoader, "__init__")
        def construct(original: Function, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            if (kind := type(loader)) not in self._kinds and endless.may_repeat(kind) and not get_worker_info():
                self._kinds.add(kind)
                around(kind, "__iter__")(functools.partial(self._epoch, kind))

        assign(_BaseDataLoaderIter, "_sampler_iter", _Indices())

    def _epoch(self, kind: type, original: Function, loader: DataLoader[Any]) -> Any:
        if type(loader) is not kind or not endless.repeats(loader):
            return original(loader)
        tap = Tap(self, loader, functools.partial(endless.epoch, original))
        tap.record.restarts = False
        return tap


class _Indices:
    """Copies the indices that an iterator draws. Having no `__get__`, it adds no Python to a fetch."""

    def __set__(self, iterator: Any, indices: Any) -> None:
        if iterator._auto_collation and not hasattr(indices, "state_dict"):  # a copy's state could not be saved
            indices, vars(iterator)[endless.DRAWN] = itertools.tee(indices)
        vars(iterator)["_sampler_iter"] = indices


class Tap:
    """What the training gets for an iterator."""

    def __init__(self, taps: Taps, loader: DataLoader[Any], iterate: Function) -> None:
        self._own, self._taps, self._iterations, self._iterate = loader, taps, taps.iterations, iterate
        self.loader = taps.loaders.adjusted(loader)
        self._iterator: Any = None
        self._drawn: Any = None
        self._is_map = not isinstance(loader.dataset, IterableDataset)
        self._declared, self._has_batched_items = batches.made_by(loader.dataset, loader.batch_size), False
        self._left: int | None = None  # batches until the epoch's end, once the source has been restarted
        self.given = 0  # to the training
        hash(identity := weakref.ref(loader))  # a reference can be hashed later only if it was while alive
        self.record = Iteration(
            identity, settings_of(self.loader), length_of(self.loader), weakref.ref(self), origins.here()
        )
        if is_first := self._iterations.first_fetch is None:
            taps.on_first_iteration()
            self._iterations.first_fetch = monotonic()
        if identity in self._iterations.trained:  # a second restart would make an epoch of one step
            taps.drain = False
        activity, began = self._iterations.activity(self.record), monotonic()
        if not self._is_replayed():
            self.open()
        if not self.is_held():
            activity.wait += _held_up(began)
        elif is_first:  # reading the dataset is start-up, not the first step
            self._iterations.first_fetch = monotonic()

    def __iter__(self) -> "Tap":
        return self

    def __bool__(self) -> bool:
        return True  # a stream has no length to ask

    def __len__(self) -> int:
        return self.record.length or len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def is_held(self, places: tuple[str, ...] = ("host", "pinned", "device")) -> bool:
        """Whether its batches come from a copy of the whole dataset."""
        return any(self.record.settings.get(axis) in places for axis in ("data", "cache"))

    def __next__(self) -> Any:
        iterations, record, taps = self._iterations, self.record, self._taps
        if iterations.activities or not record.begun or taps.drain or taps.replay or self._iterator is None:
            return self._next_with_care()
        began = monotonic()
        try:
            batch, size = self.fetch()
        finally:
            iterations.wait += _held_up(began)
        record.unspent.append(size)
        iterations.fetched = True
        return batch

    def _next_with_care(self) -> Any:
        activity, taps = self._iterations.activity(self.record), self._taps
        if taps.drain and self.record.training:
            taps.drain = False
            activity.wait += self._restart()
        began = monotonic()
        try:
            if taps.replay and self._is_replayed():
                given = self.given
                (batch, size), self.given = taps.replay(self), given + 1
            else:
                if self._iterator is None:
                    self._iterations.first = True
                    self.open()
                batch, size = self.fetch()
        finally:
            activity.wait += _held_up(began)
        activity.sizes.append(size)
        return batch

    def _is_replayed(self) -> bool:
        return self._taps.replay is not None and self.record.identity in self._iterations.trained

    def open(self) -> None:
        self._taps.opened += 1
        self._iterator = source = self._iterate(self._own)
        self._left, self._drawn = None, getattr(source, endless.DRAWN, None)
        if isinstance(source, Feed):
            source.settings.setdefault("data", "loader")
            self.record.settings, self.record.length = source.settings, length_of(source)
        else:
            self.record.settings = settings_of(self.loader)

    def renew(self) -> None:
        """Goes on with the levers that are in now. The training still gets an epoch of its usual length."""
        self.close()
        self.open()
        self._keep_length()

    def _keep_length(self) -> None:
        """A stream's may be wrong."""
        self._left = self.record.length if self._is_map or self.given <= (self.record.length or 0) else None
        self._iterations.first = True

    def close(self) -> None:
        """Ends the workers."""
        self._iterator = None
        self._taps.loaders.release(self._own)
        endless.stop(self._own)

    def fetch(self) -> tuple[Any, int]:
        """A batch from the real source, and its samples."""
        try:
            if self._left is not None and self.given >= self._left:
                self._taps.on_short_epoch()
                self._iterator = iter(())
            batch = next(self._iterator)
        except StopIteration:
            self.record.exhausted = True
            raise
        self.given += 1
        indices: Any = self._drawn and next(self._drawn, None)
        indices = self._iterator.indices if isinstance(self._iterator, Feed) else indices
        asked = len(indices) if hasattr(indices, "__len__") else self.loader.batch_size
        if self._declared and (self._has_batched_items or sizes.of_item(batch) == self._declared):
            self._has_batched_items = True
            return batch, min(self._declared, sizes.of_item(batch))
        if not (asked and self._is_map and hasattr(indices, "__len__")):
            return batch, sizes.of_batch(batch, asked)
        return batch, asked

    def fetch_any(self) -> tuple[Any, int]:
        """The same, from the next epoch if this one is over."""
        with contextlib.suppress(StopIteration):
            if self._iterator is not None:
                return self.fetch()
        self.record.exhausted = False  # the training's own epoch goes on
        self.open()
        return self.fetch()

    def _restart(self) -> float:
        """Starts the source again, dropping what was prefetched. The training still gets an epoch of its usual length.

        Returns the wait that a true epoch's end would have caused. There the workers have no batches to finish
        first, and kernels still queued hide part of the delay.
        """
        if self.given == self.record.length:  # a true end comes first
            return 0
        began, clock = monotonic(), self._iterations.clock
        if clock:
            clock.wait(clock.mark())
        idle = monotonic()
        self._iterator = None
        endless.stop(self._own)
        stopped = monotonic()
        self.open()
        self._keep_length()
        if self.record.settings.get("persistent_workers"):
            return float(getattr(self._iterator, "checking_s", 0)) - (idle - began)
        start_s = monotonic() - stopped
        return start_s + min(start_s, stopped - idle) - (idle - began)


def _held_up(since: float) -> float:
    return monotonic() - since if threading.get_ident() == _MAIN_THREAD else 0  # a prefetching thread holds no step up


def length_of(source: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):  # a stream may have none
        return len(source)
    return None
