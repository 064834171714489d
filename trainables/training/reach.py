"""Finds all the state that some code can read: attributes at any depth, closures, and the globals that it names.

An attribute is followed only if code that was reached has its name. So a step counter that lies beside a model's
settings is no part of the model's state.
"""

import collections
import contextlib
import ctypes
import datetime
import dis
import enum
import functools
import gc
import io
import logging
import operator
import os
import pathlib
import pickle
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from scalesweep.trainables.training import chance
from scalesweep.trainables.training.origins import OURS, STANDARD, owner

ABSENT = object()
VIEW_AS_TYPE = "view(dtype)"  # among the names of code that has a call such as `view(torch.int32)`
_SCALARS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range, type(...)}
_UNCHANGING = (
    *(pathlib.PurePath, re.Pattern, slice, types.CodeType, logging.Logger, datetime.date),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
    *(
        types.ClassMethodDescriptorType,
        torch.memory_format,
        torch.layout,
        torch.finfo,
        torch._ops.OpOverloadPacket,
        torch._ops.OperatorBase,
    ),
    *(type(threading.Lock()), type(threading.RLock()), str, bytes, int, float),
)
_UNCHANGING_PACKAGES = {"numpy", "pyarrow", "typing", "_abc", "jinja2", "antlr4", "loguru"}
_MEMOS = {"_flags_cache"}  # OmegaConf fills it as a setting is read
# The globals of these packages are no script's settings.
_FOUNDATIONS = {OURS, STANDARD, "torch", "numpy", "pandas", "PIL", "scipy"}
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_BY_COMPUTED_NAME = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "__getattribute__"}
_CALLED_UNNAMED = {
    *("__call__", "__getitem__", "__getitems__", "__getattr__", "__get__", "__len__", "__iter__", "__next__"),
    *("__enter__", "__exit__", "__bool__", "__float__", "__mul__", "__rmul__", "__add__", "__contains__"),
}
_OWN_KEYS = (dict.keys, collections.OrderedDict.keys)
_MOST_OBJECTS, _MOST_PICKLED, _SHORT, _SMALL_BYTES = 300_000, 2**16, 256, 2**14


class Probe(NamedTuple):
    """State that lies in C, and is compared by its value."""

    read: Callable[[], Any]
    write: Callable[[Any], Any] | None = None


class Attributes:
    """Lets a class, a cell or an object with slots be read and written as a dict is."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self.backing = gc.get_referents(vars(holder))[0] if isinstance(holder, type) else None  # only to be read

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self._holder, name) if self.backing is None else self.backing[name]
        except (KeyError, AttributeError, ValueError):  # an empty cell raises the last
            return ABSENT

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._holder, name, value)


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and all(map(is_scalar, value)))


@functools.cache
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that it may read, and the globals."""
    attributes = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    named_globals = set[str]()
    steps = [step for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    for step in steps:
        (named_globals if "GLOBAL" in step.opname else attributes).add(step.argval)
    for method, package, kind in zip(steps, steps[1:], steps[2:], strict=False):
        if (method.argval, package.argval) == ("view", "torch") and type(vars(torch).get(kind.argval)) is torch.dtype:
            attributes.add(VIEW_AS_TYPE)
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        attributes |= _names(inner)[0]
        named_globals |= _names(inner)[1]
    return frozenset(attributes), frozenset(named_globals)


def _imported(code: types.CodeType) -> Iterator[Any]:
    """The modules that it imports when it runs, and those inside them. A relative name may match too many."""
    if names := [f".{step.argval}." for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]:
        yield from (module for own, module in list(sys.modules.items()) if any(name in f".{own}." for name in names))


def _package(thing: type | types.ModuleType) -> str | None:
    """None for the user's own."""
    module = sys.modules.get(thing.__module__) if isinstance(thing, type) else thing
    if module is None or module.__name__ == "__main__":
        return None
    file = vars(module).get("__file__")
    return owner(file) if file else "torch" if module.__name__.startswith("torch") else STANDARD


class Reach:
    def __init__(self, roots: Iterable[Any], lengths: Iterable[int] = ()) -> None:
        """A long list or array with one of these `lengths` is a table, which is listed and not entered."""
        self.names = set(_CALLED_UNNAMED)
        self.users_names: set[str] = set()  # those of the user's own code, with its globals
        self.called: set[str] = set()  # and those of libraries' too
        self.slots: list[tuple[Any, Any]] = []  # what holds a value, and under which key
        self.dicts: list[Any] = []  # those of objects too
        self.objects: list[Any] = []  # whose class could be changed; never a root, which must stay collectable
        self.sequences: list[Any] = []
        self.flat: list[Any] = []  # long containers of numbers and text
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[Any] = []
        self.tables: list[Any] = []
        self.files: list[str] = []  # behind memory maps
        self.probes: list[Probe] = []
        self.opaque: list[Any] = []  # no change in these can be seen
        self.unread: set[int] = set()  # dicts that torch's own layers never look in, and their statistics' gradients
        self.has_generator = self.is_shared = False  # a random one of its own; memory that other processes can write
        self.has_iterator = False
        self._lengths, self._queue = set(lengths), list(roots)
        self._roots = set(map(id, self._queue))
        self._seen: dict[int, Any] = {id(each): each for each in (*chance.sources(), sys.stdout, sys.stderr)}
        self._spaces: list[tuple[Any, Any, str | None, set[str]]] = []  # with its holder, package and unfollowed names
        self._computes_names: set[str | None] = set()  # packages
        self._slotted: set[tuple[int, Any]] = set()
        while self._queue:
            while self._queue and len(self._seen) < _MOST_OBJECTS:
                if not is_scalar(thing := self._queue.pop()) and id(thing) not in self._seen:
                    self._seen[id(thing)] = thing
                    try:
                        self._enter(thing)
                    except Exception:  # a proxy may raise anything when it is looked at
                        self.opaque.append(thing)
            if self._queue:
                self.opaque.append(self._queue[-1])
                break
            self._follow_names()
        if id(torch.nn.Module) in self._seen:
            functions = vars(torch.nn.functional)
            self.slots += ((functions, name) for name in self.names if callable(functions.get(name)))
        if self.users_names & {"environ", "getenv"}:
            self.probes.append(Probe(vars(os.environ)["_data"].copy))
        del self._seen, self._spaces  # which would keep the roots alive

    def _slot(self, holder: Any, key: Any) -> None:
        if (id(holder), key) not in self._slotted:
            self._slotted.add((id(holder), key))
            self.slots.append((holder, key))
            self._queue.append(holder[key])

    def _follow_names(self) -> None:
        for values, holder, package, left in self._spaces:
            named = left & self.names
            if holder is values and self._computes_names and package not in _FOUNDATIONS - {STANDARD}:
                whole = package in (None, STANDARD) and None in self._computes_names
                named |= {name for name in left if (whole or is_scalar(values[name])) and not name.startswith("__")}
            left -= named
            for name in named:
                if holder is None:
                    self._queue.append(values[name])
                else:
                    self._slot(holder, name)

    def _space(self, values: Any, holder: Any, package: str | None) -> None:
        self._spaces.append((values, holder, package, {name for name in values if isinstance(name, str)} - _MEMOS))

    def _enter(self, thing: Any) -> None:
        numpy = sys.modules.get("numpy")
        if thing is ABSENT or type(thing) is object or isinstance(thing, _UNCHANGING):
            return
        if isinstance(thing, weakref.ref):
            self._queue.append(thing())
        elif isinstance(thing, enum.Enum):
            if _package(type(thing)) is None:
                self._attributes(thing)
        elif isinstance(thing, torch.Tensor):
            self._tensor(thing)
        elif numpy and isinstance(thing, numpy.ndarray):
            self._array(thing, numpy)
        elif isinstance(thing, dict) and not dict.__len__(thing) and type(thing).keys not in _OWN_KEYS:
            self._attributes(thing)  # a lazy registry, which would import all that it lists
        elif isinstance(thing, dict | list | tuple | set | frozenset | collections.deque):
            self._container(thing)
        elif isinstance(thing, types.FunctionType):
            self._function(thing)
        elif isinstance(thing, type):
            self._class(thing)
        elif isinstance(thing, types.ModuleType):
            if (package := _package(thing)) not in _FOUNDATIONS:
                self._space(dict(_globals(vars(thing), vars(thing), package)), vars(thing), package)
        elif (parts := _parts(thing)) is not None:
            self._queue += parts
        elif probe := _generator(thing):
            self.probes.append(probe)
            self.has_generator = True
        else:
            self._object(thing)

    def _class(self, kind: type) -> None:
        self._queue += kind.__mro__[1:-1]
        if kind is torch.autograd.Function:
            self.names.add("backward")
        is_fixed = (package := _package(kind)) in _FOUNDATIONS
        self._space(dict(vars(kind)), None if is_fixed else Attributes(kind), package)
        if is_fixed and "forward" in vars(kind):  # scripts do replace this one
            self._slot(Attributes(kind), "forward")

    def _tensor(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            self.opaque.append(tensor)
            return
        self.is_shared |= tensor.is_cpu and tensor.is_shared()
        is_table = tensor.is_cpu and tensor.nbytes > _SMALL_BYTES and len(tensor) in self._lengths
        (self.tables if is_table else self.tensors).append(tensor)

    def _array(self, array: Any, numpy: Any) -> None:
        if isinstance(array, numpy.memmap) and array.filename and array.mode == "r":
            self.files.append(os.fspath(array.filename))
        elif array.nbytes > _SMALL_BYTES and self._lengths.intersection(array.shape):
            self.tables.append(array)
        elif array.dtype.hasobject:
            self.sequences.append(array.reshape(-1))
            self._queue += array.flat
        else:
            self.arrays.append(array)

    def _container(self, container: Any) -> None:
        members = container.values() if isinstance(container, dict) else container
        if len(container) > _SHORT and isinstance(container, list) and len(container) in self._lengths:
            self.tables.append(container)
        elif isinstance(container, tuple | frozenset):
            self._queue += container
        elif len(container) > _SHORT and all(map(is_scalar, members)):
            self.flat.append(container)
        elif isinstance(container, dict):
            self.dicts.append(container)
            if isinstance(container, collections.OrderedDict) and 1 < len(container) <= _SHORT:
                self.probes.append(Probe(functools.partial(list, container)))  # its order lies outside the dict
            for key in container:
                self._slot(container, key)
        else:
            self.sequences.append(container)
            self._queue += container
        if _package(type(container)) not in _FOUNDATIONS:
            self._attributes(container)

    def _function(self, function: Any) -> None:
        package = owner(function.__code__.co_filename)
        attributes, named_globals = _names(function.__code__)
        if package == OURS:
            self._queue.append(getattr(function, "__wrapped__", None))
            return
        self.names |= attributes
        cells = [Attributes(cell) for cell in function.__closure__ or ()]
        if package in _FOUNDATIONS:  # it may be a decorator's wrapper
            self._queue += filter(callable, (cell["cell_contents"] for cell in cells))
            return
        self.called |= attributes | named_globals
        if package is None:
            self.users_names |= attributes | named_globals
            self._attributes(function)
            self._queue += (each for each in _imported(function.__code__) if each and _package(each) is None)
            if function.__defaults__:
                self._slot(Attributes(function), "__defaults__")
            if "globals" in named_globals:
                self._queue.append(function.__globals__)
        if not _BY_COMPUTED_NAME.isdisjoint(attributes | named_globals):
            self._computes_names.add(package)
        self._queue += function.__defaults__, function.__kwdefaults__
        for cell in cells:
            self._slot(cell, "cell_contents")
        for name, value in _globals(function.__globals__, named_globals, package):
            if not (isinstance(value, types.ModuleType) and _package(value) in _FOUNDATIONS):
                self._slot(function.__globals__, name)

    def _attributes(self, thing: Any) -> bool:
        """Returns whether they are all the state that it has."""
        kind = type(thing)
        self._queue.append(kind)
        if id(thing) not in self._roots and not isinstance(thing, types.FunctionType):
            self.objects.append(thing)
        slots = [name for each in kind.__mro__ for name, member in vars(each).items() if _is_slot(each, member)]
        self._space(dict.fromkeys(slots), Attributes(thing), _package(kind))
        if (
            kind.__module__.startswith("torch.nn.modules.")
            and isinstance(thing, torch.nn.Module)
            and not hasattr(kind, "__iter__")
        ):
            self.unread.update(id(each) for each in (thing._parameters, thing._buffers, thing._modules) if not each)
            self.unread.update(id(thing._buffers[name]) for name in _STATISTICS if name in thing._buffers)
        if isinstance(values := getattr(thing, "__dict__", None), dict):
            self.dicts.append(values)
            self._space(values, values, _package(kind))
        return bool(slots) or values is not None or "__slots__" in vars(kind)

    def _object(self, thing: Any) -> None:
        kind = type(thing)
        package = kind.__module__.partition(".")[0]
        self.has_iterator |= isinstance(thing, Iterator) and not isinstance(thing, io.IOBase)
        if package in _UNCHANGING_PACKAGES and not isinstance(thing, Iterator):
            return
        if kind.__module__.startswith("torch._") and not isinstance(thing, torch.nn.Module):  # the compiler's own
            return
        if package == "pandas" and hasattr(thing, "_mgr"):  # `df[name] = ...` replaces a block, and `loc` writes in one
            self.probes.append(Probe(lambda: [id(block.values) for block in thing._mgr.blocks]))
            self._queue += (block.values for block in thing._mgr.blocks)
        elif package == "pandas":
            self._queue += (getattr(thing, name, None) for name in ("_ndarray", "_data", "_mask", "_codes"))
            self.probes.append(Probe(lambda: id(getattr(thing, "_pa_array", None))))
        elif package == "tokenizers" and hasattr(thing, "get_vocab_size"):
            self.probes.append(Probe(thing.get_vocab_size))
        elif package in ("datasets", "transformers") and (described := _self_contained(kind)):
            self._shallowly(thing, described)
        elif isinstance(shared := getattr(thing, "_obj", thing) if package == "multiprocessing" else thing, _C_DATA):
            self.probes.append(Probe(functools.partial(bytes, shared)))
            self.is_shared = True
        elif package in _HANDLES or isinstance(thing, io.IOBase | torch.jit.ScriptModule):
            self.opaque.append(thing)
        elif not self._attributes(thing):
            self._by_pickle(thing)

    def _shallowly(self, thing: Any, described: str) -> None:
        """Its library's code names half the process, and reads none of that."""
        values, read = vars(thing), operator.attrgetter(described)
        self.dicts.append(values)
        self.slots += ((values, name) for name in values)
        self._queue += (values[name] for name in values if name.startswith("_format") or _is_code(values[name]))
        self.probes.append(Probe(lambda: (len(thing), repr(read(thing)))))

    def _by_pickle(self, thing: Any) -> None:
        try:
            is_small = len(pickle.dumps(thing)) < _MOST_PICKLED
        except Exception:
            is_small = False
        if is_small:
            self.probes.append(Probe(functools.partial(pickle.dumps, thing)))
        else:
            self.opaque.append(thing)


_C_DATA = (ctypes._SimpleCData, ctypes.Array)
_HANDLES = {"threading", "_thread", "queue", "multiprocessing", "socket", "concurrent", "h5py", "sqlite3", "lmdb"}


# Hugging Face's tables and tokenizers, each with what a script may change in place.
_SELF_CONTAINED = {"Dataset": "_info.features", "PreTrainedTokenizerBase": "_special_tokens_map"}


def _self_contained(kind: type) -> str | None:
    return next((_SELF_CONTAINED[each.__name__] for each in kind.__mro__ if _is_of_hugging_face(each)), None)


def _is_of_hugging_face(kind: type) -> bool:
    return kind.__name__ in _SELF_CONTAINED and kind.__module__.startswith(("datasets.", "transformers."))


def _is_slot(kind: type, member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind)


def _globals(values: dict[str, Any], names: Iterable[str], package: str | None) -> Iterator[tuple[str, Any]]:
    """Of a library's, only its switches and its code. The rest are caches and registries."""
    for name in names:
        if name in values and (package is None or is_scalar(values[name]) or _is_code(values[name])):
            yield name, values[name]


def _is_code(value: Any) -> bool:
    """A built-in function is none, under a patch of ours either."""
    while isinstance(value, types.FunctionType) and owner(value.__code__.co_filename) == OURS:
        if (value := vars(value).get("__wrapped__")) is None:
            return True
    return isinstance(value, types.FunctionType | types.ModuleType | type)


def _parts(thing: Any) -> list[Any] | None:
    """What a method or another wrapper of a function is made of."""
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.BuiltinFunctionType | types.MethodWrapperType):
        return [thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, staticmethod | classmethod | functools._lru_cache_wrapper):
        return [thing.__wrapped__]
    if isinstance(thing, contextlib._GeneratorContextManager) and "func" in vars(thing):  # a decorator makes it anew
        return [thing.func, thing.args, thing.kwds]
    if isinstance(thing, types.MappingProxyType):
        return gc.get_referents(thing)
    if isinstance(thing, property):
        return [thing.fget]
    return [] if type(thing).__name__ in ("PyCapsule", "cython_function_or_method", "_tuplegetter") else None


def _generator(thing: Any) -> Probe | None:
    if (ways := chance.ways(thing)) is None:
        return None
    read, write = ways
    return Probe(lambda: chance.frozen(read()), lambda state: write(chance.thawed(state)))
