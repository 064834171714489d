"""Changes to other people's functions, for the life of the watched process. It does not import torch."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Function], None]:
    """The decorated function is called in place of `owner.name`, with the original as its first argument."""

    def patch(wrapper: Function) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)

    return patch


def after_import(name: str) -> Callable[[Callable[[Any], None]], None]:
    """The decorated function is given the module as soon as it has been imported, if it ever is."""

    def register(action: Callable[[Any], None]) -> None:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, _Waiting(name, action))

    return register


class _Waiting:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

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
                    sys.meta_path.remove(self)
                    self._action(module)

        return spec
