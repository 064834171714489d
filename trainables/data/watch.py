"""Knows whether a dataset would still give the samples that it gave before.

Its small state is compared whole. Of a table with a row for each sample, only a batch's own rows are.
"""

import io
import itertools
import os
import pickle
import re
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from scalesweep.trainables.data import albumented, reading
from scalesweep.trainables.hooks.patcher import Function, Patches, around
from scalesweep.trainables.hooks.trail import Trail
from scalesweep.trainables.timing import limits
from scalesweep.trainables.training import chance
from scalesweep.trainables.training.origins import OURS, owner
from scalesweep.trainables.training.reach import Reach
from scalesweep.trainables.training.snapshot import WHOLE, Snapshot, checksum, stamp, value_at
from scalesweep.trainables.training.tally import StepAside

_MOST_BYTES = 2**23  # that are read again for each batch

Files = dict[Any, Any]  # the stamp of each path


class _Digest(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or equal values would differ in which of their parts are one object
        self._met: dict[int, Any] = {}  # a graph's parts point back at it

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # its own way takes all of a view's storage
            return str, (f"{value.shape} {value.dtype} {checksum(value.to_dense())}",)
        if hasattr(value, "__dict__") and not isinstance(value, type | types.FunctionType):
            if id(value) in self._met:
                return int, (list(self._met).index(id(value)),)
            self._met[id(value)] = value
        return NotImplemented


def digest(value: Any) -> int:
    _Digest(written := io.BytesIO()).dump(value)
    return zlib.crc32(written.getbuffer())


def _holds_objects(table: Any) -> bool:
    return isinstance(table, list) or table.dtype.hasobject


def _is_private(array: Any) -> bool:
    """Whether a fork's writes to it stay its own. A view of a memory map looks like any other array."""
    private = re.findall(r"^(\w+)-(\w+) rw-p", limits.read("/proc/self/maps"), re.M)
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in private)


def _as_array(table: Any, lengths: Any) -> Any:
    """With its rows along the first axis, which in a DataFrame's block they are not."""
    if isinstance(table, torch.Tensor):
        return table.detach().view(torch.int16).numpy() if table.dtype is torch.bfloat16 else table.detach().numpy()
    return table.swapaxes(0, next(at for at, size in enumerate(table.shape) if size in lengths))


def _names_seed(reach: Reach) -> bool:
    return "initial_seed" in reach.users_names or {"get_worker_info", "seed"} <= reach.users_names


class Watch:
    def __init__(self, loader: DataLoader[Any], roots: Sequence[Any], by_rows: bool = True) -> None:
        self._subsets, dataset = [], loader.dataset
        while type(dataset) is Subset:
            self._subsets.append(dataset)
            dataset = dataset.dataset
        self.lengths = [len(each) for each in (*self._subsets, dataset)]  # type: ignore[arg-type]
        self._by_rows = by_rows
        self.renew([loader.dataset, *roots])
        self.reach = self.snapshot.reach
        self._tables: list[Any] = [
            each if type(each) is list else _as_array(each, self.lengths) for each in self.reach.tables
        ]
        self._outlines = self._outline()

    def renew(self, roots: Sequence[Any]) -> None:
        self.snapshot = Snapshot(roots, lengths=self.lengths if self._by_rows else ())

    def _outline(self) -> list[int]:
        return [each.data_ptr() if isinstance(each, torch.Tensor) else len(each) for each in self.reach.tables]

    def holds(self, contents: bool = True) -> bool:
        """Apart from what is in its tables."""
        return self.snapshot.holds(contents) and self._outline() == self._outlines

    def is_only_patched(self) -> bool:
        """Whether a lever has put its functions in, as `gpu_images` does in each worker, and all else is as it was."""
        changed = [] if self.holds() else self.snapshot.changes()
        codes = [key is not WHOLE and getattr(value_at(holder, key), "__code__", None) for holder, key in changed]
        return bool(codes) and all(each and owner(each.co_filename) == OURS for each in codes)

    def _picks(self, indices: Any) -> list[list[Any]]:
        """In the dataset, and in each that it is a subset of."""
        picks = [list(indices)]
        for subset in self._subsets:
            picks.append([int(subset.indices[index]) for index in picks[-1]])
        return picks

    def rows(self, indices: Any) -> list[Any]:
        """A value for each sample, which changes with its row in any table."""
        if not self._tables:
            return []
        picks, columns = self._picks(indices), []
        for table in self._tables:
            for picked in (each for each, length in zip(picks, self.lengths, strict=True) if length == len(table)):
                if _holds_objects(table):
                    columns.append(
                        [repr(row) if type(row := table[at]) in (int, str) else digest(row) for at in picked]
                    )
                else:
                    columns.append(list(map(zlib.crc32, table[picked].copy().reshape(len(picked), -1).view("u1"))))
        return list(map(hash, zip(*columns, strict=True)))

    def tables(self) -> list[int]:
        """The same for all of each."""
        return [digest(each) if _holds_objects(each) else checksum(each) for each in self._tables]

    def require_visible(self, loader: DataLoader[Any]) -> None:
        if self.reach.opaque:
            raise StepAside(f"the dataset uses a {type(self.reach.opaque[0]).__name__}, whose changes cannot be seen")
        # A `worker_init_fn` among the roots may well name the seed.
        if _names_seed(self.reach) and _names_seed(Reach([loader.dataset, loader.collate_fn])):
            raise StepAside("the dataset reads its worker's seed, which is new in each epoch")
        if self.snapshot.placed:
            raise StepAside("the dataset uses tensors on the GPU, which no worker can read")

    def _reads_own_rows(self, original: Function, fetcher: Any, indices: Any) -> bool:
        """In a worker, whose memory is its own: the samples must stay the same when all other rows are spoilt."""

        def read() -> int:
            with albumented.independent(chance.seed(0)):
                return digest([fetcher.dataset[index] for index in indices])

        try:
            read()
            before, picks = read(), self._picks(indices)
            for table in self._tables:
                rows = [at for each, size in zip(picks, self.lengths, strict=True) if size == len(table) for at in each]
                if _holds_objects(table):
                    kept = {at: table[at] for at in rows}
                    table[:] = None if hasattr(table, "dtype") else [None] * len(table)
                else:
                    kept = {at: table[at].copy() for at in rows}
                    table[...] = table == 0
                for at, row in kept.items():
                    table[at] = row
            return read() == before or read() != read()  # the latter draws from a generator, and is refused for that
        except Exception:
            return False

    def is_by_rows(self, loader: DataLoader[Any]) -> bool:
        """Whether a sample depends on its own row of each table alone."""
        arrays = [each for each in self._tables if hasattr(each, "dtype")]
        is_private = not self.reach.is_shared and all(map(_is_private, arrays))
        if not is_private or sum(each.nbytes for each in arrays) > limits.memory()[0] / 4 / limits.local_ranks():
            return not self._tables
        picks, seed = [[self.lengths[0] * at // 7 for at in range(7)]], torch.default_generator.get_state()
        options = {"num_workers": 1, "pin_memory": False, "persistent_workers": False}
        return not self._tables or next(reading.iterator(loader, iter(picks), seed, self._reads_own_rows, **options))


def for_each_batch(loader: DataLoader[Any], roots: Sequence[Any]) -> Watch:
    """One that can be asked before every batch, as a loader without workers would see a change at once."""
    (watch := Watch(loader, roots)).require_visible(loader)
    if loader.batch_sampler is None or not watch.is_by_rows(loader):
        watch = Watch(loader, roots, by_rows=False)
    if sum(each.nbytes for each in watch.snapshot.contents) > _MOST_BYTES:
        raise StepAside("the dataset's arrays are too large to check for changes at each batch")
    return watch


def have_not_changed(files: Files) -> bool:
    return list(map(stamp, files)) == list(files.values())


def _is_incidental() -> bool:
    """Whether a file is being used to import a module, or by a trial to note which files are."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 10)
    return any(
        frame.f_code is Trail.note.__code__ or "<frozen importlib" in frame.f_code.co_filename for frame, _ in frames
    )


def note_files(hdf5: bool = False) -> Callable[[], Files]:
    """For a worker. The function that it returns gives the files that were used since its last call.

    HDF5 may hold a change back from its file, so its stamp is not enough for a cache.
    """
    paths: Files = {}
    is_stamping = False

    def note(path: Any) -> None:
        nonlocal is_stamping
        if isinstance(path, str | bytes | os.PathLike) and not is_stamping and (name := os.fspath(path)) not in paths:
            is_stamping = True
            if not _is_incidental():
                paths[name] = stamp(name)
            is_stamping = False

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
            note(details[0])

    def noting(original: Function, *args: Any, **kwargs: Any) -> Any:
        note(next(iter((*args, *kwargs.values())), None))
        return original(*args, **kwargs)

    def taken() -> Files:
        found = {path: each for path, each in paths.items() if not os.fsdecode(path).startswith("/proc/")}
        paths.clear()
        return found

    sys.addaudithook(hear)
    # Python's hook does not hear of these. No `Watch` reaches them, or it would take the patch for a change.
    libraries = (sys.modules.get("cv2"), "imread"), (hdf5 and sys.modules.get("h5py.h5f"), "open")
    for holder, name in ((os, "stat"), (torch.UntypedStorage, "from_file"), *libraries):
        if hasattr(holder, name):
            around(holder, name)(noting)
    if operator := getattr(torch.ops.image, "read_file", None):
        Patches().around_operator(operator, noting)
    return taken
