"""The larger modules inside a model. During a model's call, a lever may wrap their calls too."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.jit import ScriptModule

from scalesweep.trainables.hooks.patcher import Function

# Module.__call__ goes through this attribute if it is set. Unlike `forward` or a hook, it is neither saved nor copied.
ENTRY = "_compiled_call_impl"
_LEAST = 5  # modules inside a part. Wrapping a smaller one would cost more than it could save
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # from torch 2.8 on


class Entry(functools.partial[Any]):
    """A function that adds no frame of its own, and that Dynamo can trace and guard."""

    model: Any = None
    compiled: Function | None = None
    is_part: bool = False

    def __reduce__(self) -> Any:
        return type(None), ()  # for the modules that copy all their attributes, as RNNs do


def saves_otherwise() -> bool:
    """Whether the script checkpoints, compresses or moves what is saved for the backward pass. A capture is ours."""
    hooks = _saving_hooks and _saving_hooks(True)
    return bool(hooks) and not str(getattr(hooks[0], "__module__", "")).startswith("scalesweep.")  # type: ignore[index]


def _may_run_again() -> bool:
    """As a checkpointed part does in the backward pass, by when nothing wraps it."""
    return not torch.is_grad_enabled() or saves_otherwise()


class Parts:
    def __init__(self, make: Callable[[nn.Module], Any]) -> None:
        """`make` gives a module's `Model`, which knows its state and keeps each lever's notes."""
        self.all: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._make, self._thread = make, threading.get_ident()
        self._wrappers: list[Function] = []
        self._has: dict[Function, bool] = {}

    def find(self, model: nn.Module) -> None:
        self._has.clear()
        for module in model.modules() if _saving_hooks else ():
            is_free = vars(module).get(ENTRY) is None and not (module is model or isinstance(module, ScriptModule))
            if is_free and type(module).forward is not nn.Module.forward and len(list(module.modules())) > _LEAST:
                self.all[module] = part = self._make(module)
                vars(module)[ENTRY] = entry = Entry(self._entry(part))
                entry.is_part = True

    def leave(self) -> None:
        for module in self.all:
            if getattr(vars(module).get(ENTRY), "is_part", False):
                del vars(module)[ENTRY]
        self.all.clear()

    def has(self, suits: Callable[[nn.Module], bool]) -> bool:
        if suits not in self._has:
            self._has[suits] = any(map(suits, self.all))
        return self._has[suits]

    def inside(self, outer: nn.Module) -> bool:
        return any(each in self.all for each in outer.modules() if each is not outer)

    @contextlib.contextmanager
    def wrapped(self, wrapper: Function, is_on: bool = True) -> Iterator[None]:
        """It is given a part and the next `Call`, and then a `Call`'s arguments. Earlier ones lie outside it."""
        before = self._wrappers
        self._wrappers = [*before, wrapper] if is_on else [each for each in before if each != wrapper]
        try:
            yield
        finally:
            self._wrappers = before

    def _entry(self, part: Any) -> Function:
        def enter(*args: Any, **kwargs: Any) -> Any:
            module = part.inner
            if is_dynamo_compiling():
                return module._call_impl(*args, **kwargs)
            if not self._wrappers or threading.get_ident() != self._thread or _may_run_again():
                meet = getattr(nn.Module, ENTRY)  # the script may call it as a model of its own
                return meet(module, *args, **kwargs) if meet else module._call_impl(*args, **kwargs)
            call = part.plain
            for wrapper in reversed(self._wrappers):
                call = functools.partial(wrapper, part, call)
            return call(module, args, kwargs)

        return enter
