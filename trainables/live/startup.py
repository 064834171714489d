"""How long a trial took to get going: its first steps, and the levers' work that comes later but only once."""

import time
from typing import Any

from scalesweep.trainables.timing.clock import Pause
from scalesweep.trainables.training.tally import Tally

_STEPS = 4
_MOST_LATE = 12  # steps with a capture or a compilation. More are the way that this training runs
_FILLING = "filling"


class Startup:
    def __init__(self, tally: Tally) -> None:
        """Make it when torch has been imported, or before the levers are switched."""
        self.began, self._tally = time.monotonic(), tally
        self.prepared_s, self._cold_passes = tally.preparing_s, tally.cold_passes  # as far as they have been seen
        self._steps, self._early_s = 0, 0.0
        self._late: list[float] = []

    def takes(self, step: int) -> bool:
        """Called after each early step, and each that prepared something. Returns whether that counts as start-up."""
        seconds, self.prepared_s = self._tally.preparing_s - self.prepared_s, self._tally.preparing_s
        if step <= _STEPS:
            self._steps, self._early_s = step, time.monotonic() - self.began
        elif not seconds or len(self._late) == _MOST_LATE:
            return False
        else:
            self._late.append(seconds)
        return bool(seconds)

    def marked(self, pauses: list[Pause]) -> list[Pause]:
        """A validation that a cache will make shorter is start-up too."""
        is_cold, self._cold_passes = self._cold_passes != self._tally.cold_passes, self._tally.cold_passes
        return [each._replace(kind=_FILLING) if is_cold and each.kind == "validation" else each for each in pauses]

    def seconds(self, figures: dict[str, Any]) -> float:
        """It takes the meter's figures for those validations out."""
        figures.pop(f"{_FILLING}_ms", None)
        early_s = max(0.0, self._early_s - self._steps * figures["step_ms"] / 1000)
        return float(early_s + sum(self._late) + figures.pop(f"{_FILLING}_s", 0))
