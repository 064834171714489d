"""In which steps each lever acted, and why it stepped aside."""

import sys
from collections import Counter
from collections.abc import Callable


class StepAside(Exception):
    """A lever's assumption does not hold. The message says why, as a clause."""


def reason(error: BaseException) -> str:
    if isinstance(error, StepAside):
        return str(error)
    first = str(error).strip().partition("\n")[0].rstrip(".")[:200]
    return f"it failed with {type(error).__name__}: {first}"


class Tally:
    def __init__(self) -> None:
        self.acting: set[str] = set()  # axes, in the step in progress
        self.standing: set[str] = set()  # those that act at every step, as a switch does
        self.steps: Counter[str] = Counter()
        self.reasons: dict[str, list[str]] = {}
        self.on_aside: list[Callable[[], None]] = []

    def close_step(self) -> None:
        steps = self.steps
        for axis in self.acting | self.standing:
            steps[axis] += 1
        self.acting.clear()

    def aside(self, axis: str, why: str) -> None:
        """Each reason is said once."""
        if why not in (reasons := self.reasons.setdefault(axis, [])) and len(reasons) < 8:
            reasons.append(why)
            print(f"scalesweep: {axis} steps aside: {why}.", file=sys.stderr, flush=True)
            for action in self.on_aside:
                action()
