"""Times Python's collector throughout a trial, since a few sampled steps may fall between two of its full passes."""

import gc
import time
from collections import Counter

from scalesweep.trainables.live.run import Run
from scalesweep.trainables.training import origins


class Collector:
    def __init__(self, run: Run) -> None:
        self._run, self._started = run, 0.0
        self._passes: list[tuple[float, float, bool, origins.Site | None]] = []
        run.after_step[1].append(lambda: gc.callbacks.append(self._note))

    def _note(self, phase: str, about: dict[str, int]) -> None:
        if phase == "start":
            self._started = time.monotonic()
        elif about["generation"]:
            seconds = time.monotonic() - self._started
            self._passes.append((self._started, seconds, about["generation"] == 2, origins.here()))

    def share(self, since: float) -> float:
        """It also blames the line that calls the collector, or else the one that most often sets it off."""
        passes = [each for each in self._passes if each[0] >= since]
        if sum(is_full for _, _, is_full, _ in passes) == 1:  # it may never come again
            passes = [each for each in passes if not each[2]]
        sites = Counter(site for *_, site in passes if site)
        calls = [site for site in sites if "collect(" in site.text()]
        self._run.origins["collection"] = max(calls or sites, key=sites.__getitem__, default=None)
        return float(sum(seconds for _, seconds, _, _ in passes) / (time.monotonic() - since))
