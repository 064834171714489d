"""Sees what a script's DataLoaders deliver, and tells training from validation and checkpoints."""

import contextlib
import threading
import time
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from scalesweep.trainables import batches
from scalesweep.trainables.script.patching import around
from scalesweep.trainables.timing.meter import Meter

_MAIN_THREAD = threading.main_thread().ident


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    loader: DataLoader[Any]  # a copy of its settings: the loader itself would keep persistent workers alive
    identity: weakref.ref[DataLoader[Any]]
    training: bool = False
    begun: bool = False
    exhausted: bool = False
    last_turn: int = -2
    held_back: deque[tuple[Any, int]] = field(default_factory=deque)


@dataclass
class _Stretch:
    """Time in which the script did one thing: a pass's fetches, or 'eval', 'checkpoint' or 'train'."""

    what: Pass | str
    mark: Any
    sizes: list[int] = field(default_factory=list)
    wait: float = 0

    def waited_since(self, began: float) -> None:
        if threading.get_ident() == _MAIN_THREAD:  # a prefetching thread holds no step up
            self.wait += time.monotonic() - began


@dataclass
class Delivery:
    """What training received since the last optimizer step."""

    sizes: list[int] = field(default_factory=list)
    wait: float = 0
    first: bool = False


class Loaders:
    def __init__(self) -> None:
        self.meter: Meter | None = None
        self.current: Pass | None = None  # the latest that trained
        self.drain = False
        self.first_fetch: float | None = None
        self._delivery = Delivery()
        self._stretches: list[_Stretch] = []
        self._trained: set[weakref.ref[DataLoader[Any]]] = set()
        self._turn = 0
        self._last_eval_turn = -2
        self._patch()

    def _patch(self) -> None:
        @around(DataLoader, "__iter__")
        def iterate(original: Any, loader: DataLoader[Any]) -> Any:
            if get_worker_info():
                return original(loader)
            with contextlib.suppress(AttributeError):  # persistent workers reuse their iterator
                loader._iterator._scalesweep_sizes.clear()  # type: ignore[union-attr]
            settings = object.__new__(DataLoader)
            vars(settings).update(vars(loader), _iterator=None)
            hash(identity := weakref.ref(loader))  # a reference can be hashed later only if it was while alive
            stretch, began = self._stretch(each := Pass(settings, identity)), time.monotonic()
            self.first_fetch = self.first_fetch or began
            iterator = original(loader)
            stretch.waited_since(began)
            iterator._scalesweep_pass = each
            return iterator

        @around(_BaseDataLoaderIter, "_next_index")
        def next_index(original: Any, iterator: Any) -> Any:
            index = original(iterator)
            if iterator._auto_collation and hasattr(index, "__len__"):
                vars(iterator).setdefault("_scalesweep_sizes", deque()).append(len(index))
            return index

        @around(_BaseDataLoaderIter, "__next__")
        def fetch(original: Any, iterator: Any) -> Any:
            each = vars(iterator).get("_scalesweep_pass")
            if each is None:
                return original(iterator)
            stretch, began = self._stretch(each), time.monotonic()
            try:
                batch, size = self._take(each, lambda: _sized(original(iterator), iterator))
            finally:
                stretch.waited_since(began)
            stretch.sizes.append(size)
            return batch

    def _take(self, each: Pass, fetch: Any) -> tuple[Any, int]:
        """To empty the queue, its batches are held back, and handed over at the epoch's end so that none is lost."""
        try:
            if self.drain and each.training and self.meter:
                self.drain = False
                self.meter.disturb()
                for _ in range(each.loader.num_workers * (each.loader.prefetch_factor or 0)):
                    each.held_back.append(fetch())
            return fetch()
        except StopIteration:
            if not each.held_back:
                each.exhausted = True
                raise
            assert self.meter
            self.meter.disturb()
            return each.held_back.popleft()

    def _stretch(self, each: Pass) -> _Stretch:
        if not self._stretches or self._stretches[-1].what is not each:
            self.note(each)
        return self._stretches[-1]

    def note(self, what: Pass | str) -> None:
        """The script turns to something else."""
        usual = isinstance(what, Pass) and what.training and not self._stretches
        self._stretches.append(_Stretch(what, self.meter.clock.mark() if self.meter and not usual else None))

    def settle(self) -> None:
        """Called at a backward pass or a step, when it is clear which of the batches before it were trained on."""
        if not self._stretches:
            return
        stretches, self._stretches = self._stretches, []
        self._turn += 1
        if len(stretches) == 1 and stretches[0].what is self.current and self.current.begun:  # the usual step
            self._delivery.sizes += stretches[0].sizes
            self._delivery.wait += stretches[0].wait
            return
        self._find_training(stretches)
        evaluates = False
        for at, stretch in enumerate(stretches):
            what, later = stretch.what, stretches[at + 1 :]
            if isinstance(what, Pass) and what.training:
                self._delivery.sizes += stretch.sizes
                self._delivery.wait += stretch.wait
                self._delivery.first |= bool(stretch.sizes) and not what.begun
                what.begun |= bool(stretch.sizes)
                self.current = what
                continue
            if what == "eval":  # a model left in eval mode, or put there at every step, is training
                evaluates = True
                if self._last_eval_turn == self._turn - 1 or not any(each.what == "train" for each in later):
                    continue
            if what != "train" and self.meter and stretch.mark is not None:
                end = later[0].mark if later else self.meter.clock.mark()
                self.meter.pause("checkpoint" if what == "checkpoint" else "validation", stretch.mark, end)
        self._last_eval_turn = self._turn if evaluates else self._last_eval_turn

    def _find_training(self, stretches: list[_Stretch]) -> None:
        fetched: Counter[Pass] = Counter()
        for stretch in stretches:
            if isinstance(stretch.what, Pass):
                fetched[stretch.what] = fetched.pop(stretch.what, 0) + len(stretch.sizes)
        for each, count in fetched.items():
            # Some frameworks fetch one batch ahead, so a new epoch may deliver two at once.
            each.training |= each.last_turn == self._turn - 1 or (count <= 2 and each.identity in self._trained)
            each.last_turn = self._turn if count else each.last_turn
        delivering = [each for each, count in fetched.items() if count]
        if delivering and not any(each.training for each in delivering):
            last = delivering[-1]
            last.training = fetched[last] <= 2 or not any(stretch.what == "eval" for stretch in stretches)
        self._trained.update(each.identity for each in fetched if each.training)

    def collect(self) -> Delivery:
        self.settle()
        delivery, self._delivery = self._delivery, Delivery()
        return delivery


def _sized(batch: Any, iterator: Any) -> tuple[Any, int]:
    """The batch and its samples: the indices drawn for it where there are any, else its tensors' rows."""
    drawn = vars(iterator).get("_scalesweep_sizes")
    asked = drawn.popleft() if drawn else None
    if asked and iterator._dataset_kind == _DatasetKind.Map:
        return batch, asked
    shapes = [tensor.shape for tensor in batches.tensors(batch) if tensor.dim()]
    rows = Counter(shape[0] for shape in shapes).most_common(1)[0][0] if shapes else asked or 1
    if asked and (rows > asked or any(asked in shape[:2] for shape in shapes)):
        return batch, asked
    return batch, rows
