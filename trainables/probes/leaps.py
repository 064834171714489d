"""Ends an epoch early where no loader could: its loop is made to begin again, with nothing to run over.

Python lets a tracer jump to a loop's first line, but not past one that ends its function.
"""

import ast
import contextlib
from types import FrameType
from typing import Any

from scalesweep.trainables.live import loops

_BUILT_IN = object()


def source(loop: ast.For | ast.While) -> str | None:
    """The name from which its items come, as `range` in `enumerate(range(n))`."""
    items = loops.bare(loop.iter) if isinstance(loop, ast.For) else None
    return getattr(getattr(items, "func", items), "id", None)


class Leap:
    def __init__(self, frame: FrameType, loop: Any) -> None:
        self.frame, self._loop, self._name = frame, loop, str(source(loop))
        self._hidden: list[Any] = []  # what the name stood for

    def _names(self) -> Any:
        return self.frame.f_locals if self._name in self.frame.f_locals else self.frame.f_globals

    def follow(self, event: str) -> bool:
        """A tracer calls it at each of the frame's events, for as long as it returns true."""
        items = self._loop.iter
        is_at_start = event == "line" and self._loop.lineno <= self.frame.f_lineno <= items.end_lineno
        if is_at_start and not self._hidden:
            self._hidden.append(self._names().get(self._name, _BUILT_IN))
            self._names()[self._name] = (lambda *_, **__: ()) if isinstance(loops.bare(items), ast.Call) else ()
            with contextlib.suppress(ValueError, RuntimeWarning):  # the loop then goes on
                self.frame.f_lineno = items.lineno  # type: ignore[misc]
        elif self._hidden and not is_at_start:
            if (own := self._hidden.pop()) is _BUILT_IN:
                del self._names()[self._name]
            else:
                self._names()[self._name] = own
            return False
        return True
