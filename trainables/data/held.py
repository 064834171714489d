"""A dataset's samples, read once by workers that see all that the reading does."""

import contextlib
import copy
import functools
import pickle
import random
import re
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from scalesweep.trainables.data import reading
from scalesweep.trainables.data.deferred import Deferred
from scalesweep.trainables.data.resident import is_column, require_room
from scalesweep.trainables.data.watch import Files, Watch, digest, have_not_changed, note_files
from scalesweep.trainables.hooks.patcher import Function, around
from scalesweep.trainables.timing import limits
from scalesweep.trainables.training import batches, chance
from scalesweep.trainables.training.reach import is_scalar
from scalesweep.trainables.training.tally import StepAside

_FIRST, _CHUNK_BYTES, _CHUNKS = 16, 2**22, 64  # samples that are read twice; each chunk costs a millisecond
_ALONE_SECONDS = 1  # a longer reading is shared among workers
_ROOM = 0.4  # of the free memory. The rest is for what no trial has seen, such as validation
_FETCHES = 4  # batches in which the script uses a column on the host, after which it is kept there
_OWN_CHANCE = {"Generator", "RandomState", "Random", "default_rng"}  # may be drawn from unseen, and in few samples
_FROZEN = "so a cache would freeze their random augmentation"
_UNSEEN = "a library reads the samples from files, whose changes cannot be seen"


@dataclass
class _Chunk:
    content: Any = None  # a batch; or the samples, pickled
    rows: list[Any] = field(default_factory=list)
    files: list[Files] = field(default_factory=list)
    seconds: float = 0
    objection: str | None = None


def _is_row(node: Any) -> bool:
    """As of tokens, which would take long one by one."""
    return type(node) is list and set(map(type, node)) <= {int, float, str}


def _own(leaf: Any) -> Any:
    if type(leaf) is list:  # a row
        return leaf.copy()
    return leaf if is_scalar(leaf) else leaf.clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)


def _copies(samples: list[Any]) -> Any:
    """They share no memory with the samples."""
    return batches.map_leaves(_own, samples, _is_row)


def _bytes_read() -> int:
    return int((re.findall(r"rchar: (\d+)", limits.read("/proc/thread-self/io")) or [0])[0])


def _opens_files(read: Function) -> bool:
    """Whether it fails where none can be opened. One that is mapped adds nothing to the bytes that were read."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, before[1]))
    try:
        read()
    except Exception as error:
        return "/dev/urandom" not in str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    return False


class _Read:
    """In each worker."""

    def __init__(self, watch: Watch, stacks: bool) -> None:
        self._watch, self._stacks = watch, stacks
        self._files: Any = None
        self._entropy = 0

    def __call__(self, original: Function, fetcher: Any, indices: Any) -> _Chunk:
        try:
            return self._read(fetcher.dataset, fetcher.collate_fn, indices)
        except StepAside as error:
            return _Chunk(objection=str(error))

    def _count_entropy(self, original: Function, size: int) -> Any:
        self._entropy += 1
        return original(size)

    def _read(self, dataset: Any, collate: Function, indices: Any) -> _Chunk:
        def sample(index: int) -> Any:
            return together([index])[0] if together else dataset[index]

        if is_first := self._files is None:
            self._files = note_files()
            around(random, "_urandom")(self._count_entropy)  # as `numpy.random.default_rng()` does, unseeded
        watch, together, samples = self._watch, getattr(dataset, "__getitems__", None), []
        drawn, chunk, read_before = chance.states(), _Chunk(rows=watch.rows(indices)), _bytes_read()
        began, self._entropy, modules = time.monotonic(), 0, len(sys.modules)
        for index in indices:
            samples.append(sample(index))
            chunk.files.append(self._files())
        chunk.seconds, read = time.monotonic() - began, _bytes_read() - read_before
        if self._entropy or any(drawn.get(name, state) != state for name, state in chance.states().items()):
            raise StepAside(f"reading the samples draws random numbers, {_FROZEN}")
        again = _FIRST * is_first if _OWN_CHANCE.isdisjoint(watch.reach.users_names) else len(indices)
        if again and digest(samples[:again]) != digest([dataset[index] for index in indices[:again]]):
            raise StepAside(f"the same samples differ when read twice, {_FROZEN}")
        if is_first and collate is not default_collate:  # it may write to samples that are the dataset's own memory
            with contextlib.suppress(Exception):
                collate(list(map(sample, indices[:_FIRST])))
        self._files()  # those of a second reading are no later sample's
        if not watch.holds() or watch.rows(indices) != chunk.rows:
            raise StepAside("reading the dataset changes it, as a generator or a record of its own does")
        if not any(chunk.files) and not watch.reach.files:
            has_read = read > 1000 and modules == len(sys.modules)
            if has_read or (is_first and _opens_files(lambda: sample(indices[0]))):
                raise StepAside(_UNSEEN)
        stacked = _stacked(samples) if self._stacks else None
        chunk.content = pickle.dumps(_copies(samples)) if stacked is None else stacked
        return chunk


def _stacked(samples: list[Any]) -> Any:
    """As a batch, if rows of that are what any other batch would hold."""
    try:
        batch = default_collate(samples)
    except (RuntimeError, TypeError, KeyError):
        return None
    kinds = {tuple(getattr(leaf, "dtype", type(leaf)) for leaf in batches.leaves(each)) for each in samples}
    is_plain = all(is_column(part) or type(part) is torch.Tensor for part in batches.leaves(batch, is_column))
    return batch if is_plain and len(kinds) == 1 else None


class Held:
    def __init__(self, loader: DataLoader[Any], watch: Watch, device: torch.device, pinned: bool = False) -> None:
        """Samples that torch's own collate function stacks are held as columns on the device; others, on the host."""
        self.watch, self.stacks = watch, loader.collate_fn is default_collate
        self._length, self._device, self._pinned = len(loader.dataset), device, pinned  # type: ignore[arg-type]
        self._fetches: Counter[int] = Counter()
        self._tables = watch.tables() if loader.num_workers else []
        try:
            self._hold(loader)
        except StepAside as error:  # the kernel counts all that a worker reads; only the dataset's share comes again
            if str(error) != _UNSEEN:
                raise
            self._hold(loader)

    def _hold(self, loader: DataLoader[Any]) -> None:
        if not self._fill(loader):
            self.stacks = False
            self._fill(loader)

    def _chunks(self, loader: DataLoader[Any], rows: range, size: int, workers: int) -> Iterator[_Chunk]:
        indices = (list(rows[at : at + size]) for at in range(0, len(rows), size))
        read, seed = _Read(self.watch, self.stacks), torch.default_generator.get_state()
        options = {"num_workers": workers, "pin_memory": False, "persistent_workers": False, "in_order": True}
        chunks = reading.iterator(loader, indices, seed, read, **options)
        try:
            for chunk in chunks:
                if chunk.objection:
                    raise StepAside(chunk.objection)
                yield chunk
        finally:
            chunks._shutdown_workers()

    def _fill(self, loader: DataLoader[Any]) -> bool:
        """Returns false if the samples do not fit in columns."""
        self._columns: list[Any] = []
        self._samples: list[Any] = []
        self._rows: list[Any] = []
        self._files: list[Files] = []
        spread = range(0, self._length, max(1, self._length // _FIRST))
        (first,) = self._chunks(loader, spread, len(spread), 1)
        size = (
            len(first.content)
            if type(first.content) is bytes
            else sum(x.nbytes for x in batches.tensors(first.content))
        )
        try:
            require_room(
                size * self._length // len(spread), self._device if self.stacks else torch.device("cpu"), share=_ROOM
            )
        except MemoryError:
            raise StepAside(f"the dataset would take {size * self._length / len(spread) / 2**30:.1f} GiB") from None
        is_long = first.seconds * self._length / len(spread) > _ALONE_SECONDS
        workers = max(1, loader.num_workers, is_long * limits.cores() // limits.local_ranks())
        count = max(_FIRST, min(_CHUNK_BYTES * len(spread) // max(1, size), self._length // _CHUNKS))
        for chunk in self._chunks(loader, range(self._length), count, workers):
            if not self.stacks:
                self._samples += pickle.loads(chunk.content)
            elif type(chunk.content) is bytes or not self._store(chunk.content, len(self._files), len(chunk.files)):
                return False
            self._rows += chunk.rows
            self._files += chunk.files
        self._files = self._files if any(self._files) else []
        return True

    def _store(self, batch: Any, at: int, count: int) -> bool:
        parts, template = batches.leaves(batch, is_column), batches.map_leaves(type, batch, is_column)
        if not self._columns:
            self._template, self._columns = template, list(map(self._allocate, parts))
        if template != self._template:
            return False
        for column, part in zip(self._columns, parts, strict=True):
            if isinstance(part, torch.Tensor) and (part.shape[1:], part.dtype) != (column.shape[1:], column.dtype):
                return False
            column[at : at + count] = part
        return True

    def _allocate(self, part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            return [None] * self._length
        with torch.inference_mode(False):
            return torch.empty((self._length, *part.shape[1:]), dtype=part.dtype, device=self._device)

    def holds(self, has_own_workers: bool) -> bool:
        """At the start of a pass. A loader without workers is also checked at each batch."""
        return self.watch.holds() and (not has_own_workers or self.watch.tables() == self._tables)

    def has(self, indices: list[int], are_sound: bool, as_of_now: bool) -> bool:
        """Whether these samples are what the dataset would give: now, or in a worker that was started with the pass."""
        if not (are_sound or (indices and min(indices) >= 0 and max(indices) < self._length)):
            return False
        if self._files and not all(have_not_changed(self._files[index]) for index in indices):
            return False
        if not as_of_now:
            return True
        return self.watch.holds() and self.watch.rows(indices) == (
            [self._rows[i] for i in indices] if self._rows else []
        )

    def batch(self, indices: list[int], collate: Function) -> Any:
        if not self.stacks:
            return collate(_copies([self._samples[index] for index in indices]))
        rows, places = torch.tensor(indices, device="cpu"), {}

        def gather(column: torch.Tensor) -> torch.Tensor:
            if column.device not in places:
                places[column.device] = rows.to(column.device, non_blocking=True)
            return column.index_select(0, places[column.device])

        def pick(kind: type) -> Any:
            at, column = next(columns)
            if not isinstance(column, torch.Tensor):
                return kind(column[index] for index in indices)
            if column.is_cpu:
                return gather(column).pin_memory() if self._pinned else gather(column)
            shape = (len(indices), *column.shape[1:])
            return Deferred.of(
                shape, column.dtype, functools.partial(gather, column), functools.partial(self._fetched, at)
            )

        columns = enumerate(self._columns)
        return batches.map_leaves(pick, self._template)

    def _fetched(self, at: int) -> None:
        self._fetches[at] += 1
        if self._fetches[at] == _FETCHES:
            self._columns[at] = self._columns[at].cpu()
