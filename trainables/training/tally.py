"""In which steps each lever acted, and why it stepped aside."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator


class StepAside(Exception):
    """A lever's assumption does not hold. The message says why, as a clause."""


def reason(error: BaseException) -> str:
    if isinstance(error, StepAside):
        return str(error)
    error = getattr(error, "inner_exception", error)  # the compiler wraps it
    first = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200]
    return f"it failed with {type(error).__name__}: {first}"


class Tally:
    def __init__(self) -> None:
        self.standing: set[str] = set()  # axes that act at every step, as a switch does
        self.on_aside: list[Callable[[], None]] = []
        self.preparing_s = 0.0  # in captures and compilations so far
        self.cold_passes = 0  # over a loader, that filled a cache or came before it
        self.is_warming = False  # since this was reset, a lever has seen a call that it may record the next time
        self.begin()

    def begin(self) -> None:
        self.acting: set[str] = set()  # in the step in progress
        self.count = self._since = 0
        self._steps: Counter[str] = Counter()
        self._latest: set[str] = set()
        self.reasons: dict[str, list[str]] = {}
        self.limits: dict[str, str] = {}  # why a lever acts on only some of a model

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        began = time.monotonic() - self.preparing_s  # one may hold another
        try:
            yield
        finally:
            self.preparing_s = time.monotonic() - began

    def close_step(self, skipped: bool) -> None:
        """Steps in a row are mostly alike, and are then only counted."""
        self.count += 1
        if self.standing:
            self.acting |= self.standing
        if self.acting != self._latest:
            self._steps, self._latest, self._since = self._until(self.count - 1), set(self.acting), self.count - 1
        self.acting.clear()

    def _until(self, count: int) -> Counter[str]:
        return self._steps + Counter(dict.fromkeys(self._latest, count - self._since))

    @property
    def steps(self) -> Counter[str]:
        """In how many each has acted."""
        return self._until(self.count)

    def aside(self, axis: str, why: str) -> None:
        """Each reason is said once."""
        if why not in (reasons := self.reasons.setdefault(axis, [])) and len(reasons) < 8:
            reasons.append(why)
            print(f"scalesweep: {axis} steps aside: {why}.", file=sys.stderr, flush=True)
            for action in self.on_aside:
                action()

    def limit(self, axis: str, how: str) -> None:
        if axis not in self.limits:
            self.limits[axis] = how
            print(f"scalesweep: {axis} {how}.", file=sys.stderr, flush=True)
