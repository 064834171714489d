"""The only patcher. Whatever a `Patches` has changed is undone when it closes, in any order among several."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

_ABSENT = object()
_UNDONE: weakref.WeakKeyDictionary[Function, Any] = weakref.WeakKeyDictionary()  # each with what it replaced


def _put(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class Patches(contextlib.ExitStack):
    def around(self, owner: Any, name: str) -> Callable[[Function], None]:
        """The decorated function is called in place of `owner.name`, with the original as its first argument."""

        def patch(wrapper: Function) -> None:
            original, replaced, is_on = getattr(owner, name), vars(owner).get(name, _ABSENT), True

            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs) if is_on else original(*args, **kwargs)

            def undo() -> None:
                """Under a later patch, ours or the script's, it stays in place and only passes calls on."""
                nonlocal is_on
                is_on, _UNDONE[patched] = False, replaced
                while (top := vars(owner).get(name)) in _UNDONE:
                    _put(owner, name, _UNDONE.pop(top))

            setattr(owner, name, patched)
            self.callback(undo)

        return patch

    def around_operator(self, operator: Any, wrapper: Function) -> None:
        """For one of `torch.ops`, which must stay the object that it is: the compiler goes through them all."""
        kind = type(operator)
        self.callback(setattr, operator, "__class__", kind)
        operator.__class__ = type(
            kind.__name__, (kind,), {"__call__": lambda _, *a, **k: wrapper(operator._op, *a, **k)}
        )

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(_put, owner, name, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def add(self, listeners: list[Any], listener: Any) -> None:
        listeners.append(listener)
        self.callback(listeners.remove, listener)

    def after_import(self, name: str) -> Callable[[Callable[[Any], None]], None]:
        """The decorated function is given the module as soon as it has been imported, if it ever is."""

        def register(action: Callable[[Any], None]) -> None:
            if name in sys.modules:
                action(sys.modules[name])
            else:
                sys.meta_path.insert(0, waiting := _Waiting(name, action))
                self.callback(waiting.cancel)

        return register


_FOR_GOOD = Patches()  # what watches a trial stays until its process is killed
around, after_import, assign = _FOR_GOOD.around, _FOR_GOOD.after_import, _FOR_GOOD.set


class Swaps:
    """Patches that hold only inside a `with`, which is cheap enough to enter at every step.

    TorchScript, pickle and the script's own evaluation therefore never meet them.
    """

    def __init__(self, swaps: Iterable[tuple[Any, str, Function]]) -> None:
        """Each is an owner, a name, and a function that makes the replacement out of the original."""
        self._swaps = list(swaps)
        self._made: dict[tuple[int, Function], Function] = {}
        self._outside: list[Function] = []
        self._depth, self._lock = 0, threading.Lock()  # DataParallel enters from several threads

    @property
    def is_on(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            for at, (owner, name, make) in enumerate(self._swaps if self._depth == 1 else ()):
                self._outside.append(original := getattr(owner, name))
                if (at, original) not in self._made:
                    self._made[at, original] = make(original)
                setattr(owner, name, self._made[at, original])

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            for owner, name, _make in reversed(self._swaps) if not self._depth else ():
                setattr(owner, name, self._outside.pop())


class _Waiting:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in later)), None)
        if spec and spec.loader:

            @around(spec.loader, "exec_module")
            def execute(original: Function, module: ModuleType) -> None:
                original(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.cancel()
                    self._action(module)

        return spec
