"""Is told of each step, and says when the figure is steady. Workloads and scripts are both timed by it."""

import bisect
import enum
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from scalesweep.trainables.job import Measure, Report
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.timing.memory import MemoryLog
from scalesweep.trainables.timing.window import (
    Rhythm,
    Steps,
    Window,
    estimate,
    has_backlog,
    has_short_epochs,
    is_starved,
    refilled,
    restart_share,
    warm_up,
)

_CHECK_SECONDS = (0.2, 0.4)  # a check takes the host over a millisecond, so they are close only when the end is
_GIVE_UP_SECONDS = 0.3


class Next(enum.Enum):
    STEP = enum.auto()
    DRAIN = enum.auto()  # empty the loader's queue, then go on
    STOP = enum.auto()


class Meter:
    def __init__(
        self,
        clock: Clock,
        measure: Measure,
        agree: Callable[[list[float]], list[float]] = list,
        give_up_below: float = 0,
        first_step_s: float = 0,
        warm: bool = False,
    ) -> None:
        """`agree` returns the largest of each number over all ranks, which must stop at the same step.

        `warm` says that the loader starts only after the warm-up, so that it needs no drain.
        """
        self.clock, self.measure = clock, measure
        self.rhythm = Rhythm()
        self._agree, self._give_up_below = agree, give_up_below
        self._memory = MemoryLog(clock.device)
        self._marks = [clock.mark()]
        self._first_step_s = first_step_s  # what had passed of it before there was a clock
        self._host_times = [time.monotonic()]
        self._told: list[tuple[float, int, bool, bool]] = []
        self._table = np.zeros((1024, 5))
        self._known = 0  # steps the device has finished and the table holds
        self._pauses: defaultdict[int, list[tuple[str, Any, Any]]] = defaultdict(list)
        self._paused: defaultdict[str, float] = defaultdict(float)
        self._checked, self._next_check = 0, 2
        self._floor = 0  # no step before this one may count
        self._warm, self._drained = warm, 0 if warm else -1
        self._result: tuple[Steps, int, Window] | None = None
        self._flags: list[str] = []

    def step(self, samples: int, wait: float, first: bool, skipped: bool = False) -> Next:
        self._marks.append(self.clock.mark())
        self._host_times.append(time.monotonic())
        self._told.append((wait, samples, first, skipped))
        return self._check() if len(self._told) >= self._next_check else Next.STEP

    def pause(self, kind: str, begin: Any, end: Any) -> None:
        """Leaves the time between two marks out of the step in progress."""
        self._pauses[len(self._told)].append((kind, begin, end))

    def disturb(self) -> None:
        """The step in progress is not a true one, so the window begins after it."""
        self._floor = len(self._told) + 1

    def _read(self) -> Steps:
        # Waiting for the step of the check before leaves work queued, yet keeps the host from running far ahead.
        self.clock.wait(self._marks[self._checked])
        if len(self._told) > len(self._table):
            self._table = np.resize(self._table, (2 * len(self._told), 5))
        marks = range(self._checked + 1, len(self._marks))
        finished = self._checked + bisect.bisect(marks, False, key=lambda at: not self.clock.reached(self._marks[at]))
        for step in range(self._known, finished):
            seconds = self.clock.between(self._marks[step], self._marks[step + 1])
            seconds += 0 if step else self._first_step_s
            for kind, begin, end in self._pauses.pop(step, ()):
                self._paused[kind] += (pause := self.clock.between(begin, end))
                seconds -= pause
            self._table[step] = (max(seconds, 1e-9), *self._told[step])
            self.clock.recycle(self._marks[step])
            self._marks[step] = None
            self._known = step + 1
        self._checked = len(self._told)
        seconds, wait, samples, first, skipped = self._table[: self._known].T
        return Steps(seconds, wait, samples, first > 0, skipped > 0)

    def _check(self) -> Next:
        steps, count = self._read(), len(self._told)
        self._memory.read(count)
        start = max(warm_up(steps), self._floor)
        ready = start < self._known
        starved = bool(self._agree([ready and is_starved(steps, start, self.rhythm)])[0])
        drain, done = self._judge(steps, start, starved) if ready else (False, False)
        recent = steps.seconds[self._known // 2 :].mean() if self._known else math.inf
        horizon = np.clip(abs(self.measure.min_seconds - steps.seconds[start:].sum()), *_CHECK_SECONDS)
        gap = min(2 * count, int(horizon / recent))
        drain_any, undone_any, least_gap = self._agree([drain, not done, -gap])
        self._next_check = count + max(1, int(-least_gap))
        if drain_any:
            self._floor = self._drained = count
            return Next.DRAIN
        return Next.STEP if undone_any else Next.STOP

    def _judge(self, steps: Steps, start: int, starved: bool) -> tuple[bool, bool]:
        """Whether this rank needs a drain, and whether it has its figure."""
        measure, rhythm = self.measure, self._rhythm(steps)
        late = steps.seconds[start:].sum() >= measure.max_seconds or steps.seconds[2:].sum() >= 4 * measure.max_seconds
        short = has_short_epochs(steps, start, rhythm, starved, measure.min_seconds)
        # The first epoch starts cold, so only a later start says what a restart costs.
        unsure = not steps.first[1:].any() and (
            restart_share(steps, np.arange(start, self._known), rhythm) > 0.005 * steps.seconds[start:].mean()
        )
        if not short:
            backlog = starved and not self._warm and has_backlog(steps, self._drained, start, rhythm)
            if (backlog and not late) or (self._drained < 0 and (backlog or unsure)):
                return True, False
            if self._drained >= 0:
                start = max(start, refilled(steps, 0 if self._warm else start, rhythm))
        window = estimate(steps, start, rhythm, starved, short)
        if window is None:
            return False, False
        self._result = steps, start, window
        steady = window.margin <= measure.tolerance
        self._flags = ["restart_estimated"] if unsure and window.restart_s > 0.01 * window.step_s else []
        rate = window.samples / window.step_s
        refilling = self._drained >= max(0, self._known - rhythm.round)
        telling = window.seconds >= _GIVE_UP_SECONDS and not refilling
        if telling and rate * (1 + min(window.margin, 0.25)) < self._give_up_below:
            self._flags.append("cut_short")
            return False, True
        if self._flags and (rhythm.epoch or 0) * window.step_s < measure.max_seconds and not late:
            return False, False  # a real restart is within reach
        if not steady:
            self._flags.append("unsteady")
        return False, (steady or late) and (window.seconds >= measure.min_seconds or (late and short))

    def _rhythm(self, steps: Steps) -> Rhythm:
        """A source of unknown length shows it by restarting."""
        if self.rhythm.epoch is None and len(starts := np.flatnonzero(steps.first)) > 1:
            return Rhythm(self.rhythm.round, float(np.diff(starts).max()))
        return self.rhythm

    def report(self, rank: int) -> Report:
        assert self._result, "the meter has not said STOP"
        steps, start, window = self._result
        index, count, epoch = window.index, len(steps.seconds), self._rhythm(steps).epoch
        begin = int(index[0])
        figures = self._memory.figures(start) | {
            "samples_per_step": window.samples,
            "usual_samples": Counter(steps.samples[index].tolist()).most_common(1)[0][0],
            "step_ms": 1000 * window.step_s,
            "wait_ms": 1000 * float(steps.wait[index].mean()),
            "restart_ms": 1000 * window.restart_s,
            "epoch_steps": epoch if epoch != math.inf else None,
            "window_s": window.seconds,
            "window_steps": len(index),
            "window_margin": window.margin if math.isfinite(window.margin) else None,
            "warmup_steps": begin,
            "warmup_s": float(steps.seconds[:begin].sum()),
            **{f"{kind}_s": seconds for kind, seconds in self._paused.items()},
        }
        flags = self._flags + (["skipped_steps"] if steps.skipped[index].mean() > 0.1 else [])
        columns = {
            "step": np.arange(count),
            "step_ms": 1000 * steps.seconds,
            "wait_ms": 1000 * steps.wait,
            "samples": steps.samples.astype(int),
            "epoch_start": steps.first,
            "warmup": np.arange(count) < begin,
            "measured": np.isin(np.arange(count), index),
        }
        return Report(
            rank,
            figures=figures,
            flags=flags,
            steps={name: values.tolist() for name, values in columns.items()},
            window=(self._host_times[begin], self._host_times[int(index[-1]) + 1]),
        )
