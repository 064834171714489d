"""Stands between the training and its DataLoaders: it times each fetch, and can restart or replace the source."""

import contextlib
import copy
import inspect
import itertools
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from scalesweep.trainables import batches
from scalesweep.trainables.attach.passes import Pass, Passes
from scalesweep.trainables.attach.patching import Function, around
from scalesweep.trainables.resident import ResidentDataset

_MAIN_THREAD = threading.main_thread().ident
_DRAWN = "_scalesweep_drawn"  # on torch's iterator: the indices of each batch
_ARGUMENTS = {
    "workers": "num_workers",
    "pin_memory": "pin_memory",
    "persistent_workers": "persistent_workers",
    "prefetch_factor": "prefetch_factor",
}


class Loaders:
    def __init__(self, passes: Passes, trains_on: str | None) -> None:
        self.passes, self._trains_on = passes, trains_on
        self._copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.on_create: list[Callable[[dict[str, Any]], None]] = []  # each may change a new loader's arguments
        self.on_iterate: list[Callable[[DataLoader[Any]], dict[str, Any]]] = []  # attributes to change, for one pass
        self.on_first_pass: Callable[[], None] = lambda: None
        self.on_short_epoch: Callable[[], None] = lambda: None
        self.resident: Callable[[DataLoader[Any]], tuple[str, ResidentDataset] | None] = lambda loader: None
        self.replay: Callable[[Tap], tuple[Any, int]] | None = None  # serves the training's fetches instead
        self.drain = False
        self.is_watching = False

    def force(self, axis: str, value: Any) -> None:
        self.on_create.append(lambda arguments: arguments.update({_ARGUMENTS[axis]: value}))

    def setting(self, axis: str) -> Any:
        return self.passes.current.settings.get(axis) if self.passes.current else None

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """For loaders of our own."""
        before, self.is_watching = self.is_watching, False
        try:
            yield
        finally:
            self.is_watching = before

    def watch(self, tapped: bool = True) -> None:
        self.is_watching = True
        signature = inspect.signature(DataLoader.__init__)

        @around(DataLoader, "__init__")
        def construct(original: Function, *args: Any, **kwargs: Any) -> None:
            arguments = dict(signature.bind(*args, **kwargs).arguments)
            if self.is_watching and self.on_create and not get_worker_info() and self._may_change(arguments["dataset"]):
                for change in self.on_create:
                    change(arguments)
                if not arguments.get("num_workers"):
                    arguments.update(prefetch_factor=None, persistent_workers=False, timeout=0)
                    arguments.update(multiprocessing_context=None)
            original(**arguments)

        @around(DataLoader, "__iter__")
        def iterate(original: Function, loader: DataLoader[Any]) -> Any:
            if not self.is_watching or get_worker_info():
                return original(loader)
            return Tap(self, self._changed(loader), original) if tapped else original(self._changed(loader))

        if tapped:
            _BaseDataLoaderIter._sampler_iter = _Indices(self)

    def _may_change(self, dataset: Any) -> bool:
        """Workers may repeat a stream's samples, so the real training's other streams are left alone."""
        return not isinstance(dataset, IterableDataset) or self._trains_on in (None, type(dataset).__qualname__)

    def _changed(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """The script's own loader keeps its attributes, and a copy serves the batches."""
        changes = {name: value for change in self.on_iterate for name, value in change(loader).items()}
        if not changes:
            return loader
        if loader not in self._copies:
            self._copies[loader] = copy.copy(loader)
        served: DataLoader[Any] = self._copies[loader]
        vars(served).update(vars(loader) | {"_iterator": served._iterator} | changes)
        return served


class _Indices:
    """Copies the indices that an iterator draws. Having no `__get__`, it adds no Python to a fetch."""

    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders

    def __set__(self, iterator: Any, indices: Any) -> None:
        if self._loaders.is_watching and iterator._auto_collation and inspect.isgenerator(indices):
            indices, vars(iterator)[_DRAWN] = itertools.tee(indices)
        vars(iterator)["_sampler_iter"] = indices


class Tap:
    """What the training gets for an iterator."""

    def __init__(self, loaders: Loaders, loader: DataLoader[Any], iterate: Function) -> None:
        self.loader, self._loaders, self._passes, self._iterate = loader, loaders, loaders.passes, iterate
        self._iterator: Any = None
        self._drawn: Any = None
        self._resident: ResidentDataset | None
        self._is_map = not isinstance(loader.dataset, IterableDataset)
        self._left: int | None = None  # batches until the epoch's end, once the source has been restarted
        self.given = self._hurried = 0
        self._stamps: list[float] = []
        self._then: Callable[[], None] | None = None
        self._is_prefetched = False  # by a thread of the script's
        self._sizes: Iterator[int] | None = None  # of the batches to come, where their indices tell
        with loaders.unwatched():
            data, self._resident = loaders.resident(loader) or ("loader", None)
        settings = {"data": data}
        if self._resident is None:
            settings |= {axis: getattr(loader, name) for axis, name in _ARGUMENTS.items()}
        hash(identity := weakref.ref(loader))  # a reference can be hashed later only if it was while alive
        self.record = Pass(identity, settings, length_of(self._resident or loader), weakref.ref(self))
        if self._passes.first_fetch is None:
            loaders.on_first_pass()
            self._passes.first_fetch = monotonic()
        stretch, began = self._passes.stretch(self.record), monotonic()
        if not self._is_replayed():
            self.open()
        stretch.wait += _held_up(began)

    def __iter__(self) -> "Tap":
        return self

    def __bool__(self) -> bool:
        return True  # a stream has no length to ask

    def __len__(self) -> int:
        return len(self._resident or self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def hurry(self, most: int, stamps: list[float], then: Callable[[], None]) -> Iterator[int] | None:
        """Some fetches only note the time before and after. `then` is called before the next, and must `slow_down`.

        Returns the sizes of their batches, or None if those cannot be known.
        """
        if self._sizes is None or self._is_prefetched:
            return None
        self._hurried = int(min(most, (self.record.length or math.inf) - self.given))
        self._stamps, self._then = stamps, then
        return self._sizes

    def slow_down(self) -> None:
        self._hurried, self._then = 0, None

    def __next__(self) -> Any:
        if self._hurried > 0:
            self._hurried -= 1
            self._stamps.append(monotonic())
            batch = next(self._iterator)
            self._stamps.append(monotonic())
            return batch
        if self._then:
            self._then()
        passes, record, loaders = self._passes, self.record, self._loaders
        if passes.stretches or not record.begun or loaders.drain or loaders.replay or self._iterator is None:
            return self._next_with_care()
        began = monotonic()
        try:
            batch, size = self.fetch()
        finally:
            if threading.get_ident() == _MAIN_THREAD:
                passes.wait += monotonic() - began
            else:
                self._is_prefetched = True
        record.unspent.append(size)
        passes.fetched = True
        return batch

    def _next_with_care(self) -> Any:
        stretch, loaders = self._passes.stretch(self.record), self._loaders
        if loaders.drain and self.record.training:
            loaders.drain = False
            stretch.wait += self._restart()
        began = monotonic()
        try:
            if loaders.replay and self._is_replayed():
                batch, size = loaders.replay(self)
            else:
                if self._iterator is None:
                    self._passes.first = True
                    self.open()
                batch, size = self.fetch()
        finally:
            stretch.wait += _held_up(began)
        stretch.sizes.append(size)
        return batch

    def _is_replayed(self) -> bool:
        """A loader that nothing has trained on is replayed only while no other has been: in a rehearsal."""
        trained = self._passes.trained
        return self._loaders.replay is not None and (self.record.identity in trained or not trained)

    def open(self) -> None:
        self._iterator = iter(self._resident) if self._resident else self._iterate(self.loader)
        self._left = None
        self._drawn = getattr(self._iterator, _DRAWN, None)

    def close(self) -> None:
        """Ends the workers."""
        self._iterator = self.loader._iterator = None

    def fetch(self) -> tuple[Any, int]:
        """A batch from the real source, and its samples."""
        try:
            if self.given == self._left:
                self._loaders.on_short_epoch()
                self._iterator = iter(())
            batch = next(self._iterator)
        except StopIteration:
            self.record.exhausted = True
            raise
        self.given += 1
        if self._resident:
            self._sizes = itertools.repeat(self._resident.batch_size)
            return batch, self._resident.batch_size
        indices: Any = self._drawn and next(self._drawn, None)
        asked = len(indices) if hasattr(indices, "__len__") else self.loader.batch_size
        if not (asked and self._is_map and hasattr(indices, "__len__")):
            return batch, rows(batch, asked)
        self._sizes = map(len, self._drawn)
        return batch, asked

    def fetch_any(self) -> tuple[Any, int]:
        """The same, from the next epoch if this one is over."""
        with contextlib.suppress(StopIteration):
            if self._iterator is not None:
                return self.fetch()
        self.open()
        return self.fetch()

    def _restart(self) -> float:
        """Starts the source again, dropping what was prefetched. The training still gets an epoch of its usual length.

        Returns the wait that a true epoch's end would have caused. There the workers have no batches to finish
        first, and kernels still queued hide part of the delay.
        """
        if self.given == self.record.length:  # a true end comes first
            return 0
        began, clock = monotonic(), self._passes.clock
        if clock:
            clock.wait(clock.mark())
        idle = monotonic()
        self._iterator = None
        stopped = monotonic()
        self.open()
        self._left, self._passes.first = self.record.length, True
        start_s = 0.0 if self.loader.persistent_workers else monotonic() - stopped
        return start_s + min(start_s, stopped - idle) - (idle - began)


def _held_up(since: float) -> float:
    return monotonic() - since if threading.get_ident() == _MAIN_THREAD else 0  # a prefetching thread holds no step up


def length_of(source: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):  # a stream may have none
        return len(source)
    return None


def rows(batch: Any, asked: int | None) -> int:
    """The samples in a batch that has no indices of its own."""
    shapes = [tensor.shape for tensor in batches.tensors(batch) if tensor.dim()]
    count = Counter(shape[0] for shape in shapes).most_common(1)[0][0] if shapes else asked or 1
    if asked and (count > asked or any(asked in shape[:2] for shape in shapes)):
        return asked
    return count
