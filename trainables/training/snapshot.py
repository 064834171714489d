"""The state that some code can reach, at one moment. Guards ask whether it still holds, and rehearsals put it back."""

import contextlib
import copy
import ctypes
import itertools
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import getitem, is_
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from scalesweep.trainables.training import batches, chance
from scalesweep.trainables.training.reach import ABSENT, Reach, is_scalar

Place = tuple[Any, Any]  # a holder and a key in it
WHOLE = object()  # as a key: the holder is a sequence, or its change cannot be placed more closely

_HOOKS, _NONE = ("_forward_", "_backward_"), set[int]()
_PIECE = 2**23  # bytes, that one thread sums
_dict_version = torch._C._dynamo.guards.dict_version
_are_at: Any = torch._C._tensors_data_ptrs_at_indices_equal
_referent = weakref.ref.__call__
_Forms: Any = torch._C._dynamo.guards.TensorGuards


def checksum(content: Any) -> int:
    """Of the bytes of an array, or of a tensor on the host."""
    if isinstance(content, torch.Tensor):
        dense = content.detach().resolve_conj().contiguous()
        return _checksum_at(dense.data_ptr(), dense.nbytes) if dense.nbytes else 0
    if content.nbytes <= _PIECE:
        is_plain = content.flags.c_contiguous and content.dtype.kind not in "mM"
        return zlib.crc32(content if is_plain else content.tobytes())
    dense = content.ravel("K")  # in the order of its memory, a transposed array needs no copy
    return _checksum_at(dense.ctypes.data, dense.nbytes)


def _checksum_at(address: int, size: int) -> int:
    memory = (ctypes.c_char * size).from_address(address)
    if size <= _PIECE:
        return zlib.crc32(memory)
    with ThreadPoolExecutor() as pool:
        return hash(
            tuple(pool.map(zlib.crc32, (memoryview(memory)[at : at + _PIECE] for at in range(0, size, _PIECE))))
        )


def stamp(path: str | bytes) -> tuple[int, ...] | None:
    """It changes whenever the file does."""
    try:
        status = os.stat(path)  # noqa: PTH116  (a Path would double the cost)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def value_at(holder: Any, key: Any) -> Any:
    return holder.get(key, ABSENT) if isinstance(holder, dict) else holder[key]


def _is_unhooked(key: Any, value: Any) -> bool:
    return isinstance(key, str) and key.startswith(_HOOKS) and "_hooks" in key and isinstance(value, dict) and not value


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and is_scalar(now) and is_scalar(before) and now == before)


def _home(holder: Any) -> Any:
    """The dict that changes with it, if any does."""
    return holder if isinstance(holder, dict) or holder.backing is None else holder.backing


def _form(tensor: torch.Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def tensors_at(places: Iterable[Place]) -> list[torch.Tensor]:
    return batches.tensors([holder if key is WHOLE else value_at(holder, key) for holder, key in places])


class _Columns:
    """Values and lengths, laid out so that a check runs no Python for each."""

    def __init__(self, slots: list[tuple[Any, Any, Any]], sized: list[tuple[Any, Any]]) -> None:
        self._holders, self._keys, self._values = ([slot[at] for slot in slots] for at in range(3))
        self._sized, self.sizes = [each for each, _ in sized], [len(before) for _, before in sized]

    def hold(self) -> bool:
        return (
            all(map(is_, map(getitem, self._holders, self._keys), self._values))
            or all(map(_is_same, map(getitem, self._holders, self._keys), self._values))
        ) and (not self.sizes or list(map(len, self._sized)) == self.sizes)


class Snapshot:
    def __init__(self, roots: Iterable[Any], device: str | None = None, lengths: Iterable[int] = ()) -> None:
        """Tensors on the `device` are known by their address, as a graph knows them. Others, by their content."""
        self.reach = found = Reach(roots := list(roots), lengths)
        self._roots = [weakref.ref(each) for each in roots if type(each).__weakrefoffset__]
        self._types = self._find_types()
        self.written: list[Place] | None = None  # by the code itself, once `settle` has seen it run
        self._slots = [(holder, key, holder[key]) for holder, key in found.slots]
        self._dicts = [(each, dict(each)) for each in found.dicts]
        self._sequences = [(each, list(each)) for each in found.sequences]
        self._flat, self._flat_copies = found.flat, list(map(copy.copy, found.flat))
        self.placed = [each for each in found.tensors if each.device.type == device or not each.is_cpu]
        placed = set(map(id, self.placed))
        self.contents = [*found.arrays, *(each for each in found.tensors if id(each) not in placed)]
        self._note_placement()
        self._checksums, self._probed = list(map(checksum, self.contents)), self._probe()
        self._restless: set[int] = set()
        self._arrange()

    def _find_types(self) -> list[Any]:
        return [torch.get_default_dtype(), *map(type, map(_referent, self._roots)), *map(type, self.reach.objects)]

    def _arrange(self) -> None:
        """Most dicts never change, and one look at the version of each then stands for all that it holds."""
        classes = [_home(holder) for holder, _, _ in self._slots if _home(holder) is not holder]
        steady = {id(each): each for each in (*classes, *(each for each, _ in self._dicts))}
        steady = {number: each for number, each in steady.items() if number not in self._restless}
        self._steady = _Columns([slot for slot in self._slots if id(_home(slot[0])) in steady], [])
        self._keyed = [each for each, _ in self._dicts if id(each) in steady]
        self._keys = [list(was) for each, was in self._dicts if id(each) in steady]
        loose = [*(pair for pair in self._dicts if id(pair[0]) not in steady), *self._sequences]
        self._loose = _Columns([slot for slot in self._slots if id(_home(slot[0])) not in steady], loose)
        # Each module has seven empty dicts of hooks, and torch numbers every hook that it adds.
        unhooked = {id(value) for _, key, value in self._slots if _is_unhooked(key, value)} | self.reach.unread
        self._versioned = [each for number, each in steady.items() if number not in unhooked]
        self._versions, self._hooks, self._touched = list[int](), -1, set[int]()
        self._filled = [each for each, before in self._sequences if before]
        self._members = [member for _, before in self._sequences for member in before]

    def _note_placement(self) -> None:
        self._addresses: list[Any] = list(map(torch.Tensor.data_ptr, self.placed))
        self._places = list(range(len(self.placed)))
        self._formed = tuple(each for each in self.placed if id(each) not in self.reach.unread)
        self._forms = list(map(_form, self._formed))
        self._has_same_forms()

    def _has_same_forms(self) -> bool:
        """torch's own check is much quicker, but also fails when autocast is switched."""
        is_same = list(map(_form, self._formed)) == self._forms
        if is_same:
            self._check_forms = _Forms(*self._formed, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return is_same

    def _probe(self) -> list[Any]:
        return [*(probe.read() for probe in self.reach.probes), *map(stamp, self.reach.files)]

    def holds(self, contents: bool = True) -> bool:
        """Whether nothing has changed. Without `contents`, the numbers inside arrays and tensors are not read."""
        try:
            versions = list(map(_dict_version, self._versioned))
            if versions == self._versions and RemovableHandle.next_id == self._hooks:
                self._touched = _NONE
            elif self._steady.hold() and list(map(list, self._keyed)) == self._keys:
                self._note_versions(versions)
            else:
                return False
            return (
                self._loose.hold()
                and _are_at(self.placed, self._addresses, self._places)
                and (self._check_forms(*self._formed) or self._has_same_forms())
                and self._find_types() == self._types
                and (not self._filled or self._has_same_members())
                and self._flat == self._flat_copies
                and (not self._probed or self._probe() == self._probed)
                and (not contents or not self.contents or list(map(checksum, self.contents)) == self._checksums)
            )
        except Exception:  # a key is gone, or a number has become an array
            return False

    def _note_versions(self, versions: list[int]) -> None:
        """A dict that changes between every two checks, in keys that do not matter, is compared key by key."""
        touched = {
            id(each) for each, now, was in zip(self._versioned, versions, self._versions, strict=False) if now != was
        }
        if restless := touched & self._touched:
            self._restless |= restless
            self._arrange()
        else:
            self._versions, self._hooks, self._touched = versions, RemovableHandle.next_id, touched

    def _has_same_members(self) -> bool:
        now = list(itertools.chain(*self._filled))
        return all(map(is_, now, self._members)) or all(map(_is_same, now, self._members))

    def outline(self) -> int:
        """The same for states that differ only in their numbers, and so most likely run the same lines."""
        switches = sum(hash((key, value)) for _, key, value in self._slots if isinstance(value, bool | str | None))
        sizes = sum(map(len, self._keys)) + sum(self._loose.sizes)
        return hash((switches, len(self._slots), sizes, sum(form[-1] for form in self._forms), *self._types))

    def changes(self) -> list[Place]:
        """Where the state differs. What is written inside a tensor on the device is not seen."""
        found = {
            (id(holder), key): (holder, key)
            for holder, key, before in self._slots
            if not _is_same(value_at(holder, key), before)
        }
        for holder, earlier in self._dicts:
            for key in holder.keys() | earlier.keys():
                if not _is_same(holder.get(key, ABSENT), earlier.get(key, ABSENT)):
                    found[id(holder), key] = holder, key
        wholes = [each for each, was in self._sequences if len(each) != len(was) or not all(map(_is_same, each, was))]
        wholes += [each for each, was in zip(self._flat, self._flat_copies, strict=True) if each != was]
        wholes += [each for each, was in zip(self.contents, self._checksums, strict=True) if checksum(each) != was]
        wholes += [each for each, was in zip(self.placed, self._addresses, strict=True) if each.data_ptr() != was]
        wholes += [each for each, was in zip(self.reach.probes, self._probed, strict=False) if each.read() != was]
        return [*found.values(), *((each, WHOLE) for each in wholes)]

    def settle(self) -> None:
        """Call it after the code has run once. What that wrote is no longer watched, since it will write it again."""
        self.written = self.changes()
        places = {(id(holder), key) for holder, key in self.written}
        holders = {id(holder) for holder, key in self.written if key is WHOLE}
        stale = {id(before) for holder, key, before in self._slots if (id(holder), key) in places}
        self._slots = [slot for slot in self._slots if (id(slot[0]), slot[1]) not in places]
        kept = {id(value) for _, _, value in self._slots}
        self._dicts = [(each, was) for each, was in self._dicts if len(each) == len(was)]
        self._sequences = [(each, was) for each, was in self._sequences if id(each) not in holders]
        self.placed = [each for each in self.placed if id(each) in kept or id(each) not in stale]
        self._note_placement()
        self._arrange()

    def earlier(self, sequence: Any) -> list[Any] | None:
        return next((before for each, before in self._sequences if each is sequence), None)

    @contextlib.contextmanager
    def rewinding(self, *generators: torch.Generator) -> Iterator[None]:
        """Puts all back afterwards, the content of tensors and the random generators too. It must still hold."""
        tensors = [(each, each.data, each.data.clone()) for each in self.reach.tensors]
        arrays = [(each, each.copy()) for each in self.reach.arrays if each.flags.writeable]
        try:
            with chance.kept(*generators):
                yield
        finally:
            if any(tensor.is_cuda for tensor, _, _ in tensors):
                torch.cuda.synchronize()  # the code may have run on another stream
            for tensor, data, content in tensors:
                if tensor.data_ptr() != data.data_ptr():
                    tensor.data = data
                if not torch.equal(data, content):
                    data.copy_(content)
            for array, content in arrays:
                array[...] = content
            self.restore()

    def restore(self) -> None:
        """Puts Python's values back, though not the content of tensors."""
        values = {(id(holder), key): before for holder, key, before in self._slots}
        values |= {(id(holder), key): was for holder, earlier in self._dicts for key, was in earlier.items()}
        wholes = {id(each): was for each, was in (*self._sequences, *zip(self._flat, self._flat_copies, strict=True))}
        probed = {id(probe): was for probe, was in zip(self.reach.probes, self._probed, strict=False)}
        for holder, key in self.changes():
            if key is not WHOLE and (id(holder), key) in values:
                holder[key] = values[id(holder), key]
            elif key is not WHOLE:
                del holder[key]
            elif id(holder) in wholes and hasattr(holder, "clear"):
                holder.clear()
                (getattr(holder, "extend", None) or holder.update)(wholes[id(holder)])
            elif id(holder) in probed and holder.write:
                holder.write(probed[id(holder)])
