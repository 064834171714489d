"""Notes a rank's steps at as little cost as can be, and leaves the arithmetic to the meter in another process."""

import enum
from array import array
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from scalesweep.trainables.timing.clock import Clock, Mark, Pause
from scalesweep.trainables.timing.messages import MARK_SECONDS, Hello, Rhythm, Update
from scalesweep.trainables.vocabulary.job import Report

Agree = Callable[[list[float]], list[float]]


class Next(enum.Enum):
    DRAIN = enum.auto()  # empty the loader's queue, then go on
    STOP = enum.auto()


class Recorder:
    def __init__(self, clock: Clock, meter: Any, hello: Hello, agree: Agree = list, earlier_s: float = 0) -> None:
        """`meter` is a connection. `earlier_s` is what had passed of the first step before there was a recorder.

        `agree` returns the largest of each number over all ranks, which must stop at the same step.
        """
        self.rhythm = Rhythm()
        self._clock, self._meter, self._agree, self._earlier_s = clock, meter, agree, earlier_s
        self._told: list[float] = []
        self._count = self._floor = 0
        self._drained = -1
        self._read_to = self._checked_mark = clock.mark()
        self._unread: deque[tuple[int, Mark, list[Pause]]] = deque()
        self._pauses: list[Pause] = []
        self._paused_s = 0.0
        self._stride, self._mark_at, self._mark_by = 1, 0, 0.0
        self._gap, self._checked, self._turn_at = 2, 0, 2
        self._asking = self._peers_starved = False
        meter.send(hello)

    def step(self, samples: int, tokens: int, wait: float, first: bool, skipped: bool) -> Next | None:
        self._count = count = self._count + 1
        now = monotonic()
        self._told += now, self._paused_s, samples, tokens, wait, first, skipped
        self._paused_s = 0.0
        if first or count >= self._mark_at or now >= self._mark_by or count >= self._turn_at:
            self._unread.append((count, self._clock.mark(), self._pauses))
            self._pauses = []
            self._mark_at, self._mark_by = count + self._stride, now + MARK_SECONDS
            if count >= self._turn_at:
                return self._turn()
        return None

    def pause(self, pause: Pause) -> None:
        """Leaves it out of the step in progress."""
        self._pauses.append(pause)
        self._paused_s += pause.end.host - pause.begin.host
        self._mark_at = 0

    def disturb(self) -> None:
        """The step in progress is not a true one, so the window begins after it."""
        self._floor = self._count + 1

    def forget_drain(self) -> None:
        """The epoch that began with the drain has ended early, so it is not a whole one."""
        self._floor = max(self._floor, self._drained + 1)

    def _turn(self) -> Next | None:
        """Sends an update, or hears the verdict on one. Some steps lie between, so that it need not be waited for."""
        if self._asking:
            if outcome := self._hear():
                return outcome
            if self._count < self._turn_at:
                return None
        self._meter.send(self._update())
        self._asking, self._checked = True, self._count
        self._turn_at = self._count + max(1, self._gap // 6)
        return None

    def _hear(self) -> Next | None:
        verdict = self._meter.recv()
        judged_as_fed = not (verdict.starved or self._peers_starved)
        mine = [verdict.drain, not verdict.done, verdict.starved, judged_as_fed, -verdict.gap]
        drain, undone, starved, any_judged_as_fed, least_gap = self._agree(mine)
        self._asking, self._stride, self._gap = False, verdict.stride, int(-least_gap)
        self._peers_starved = bool(starved) and not verdict.starved
        self._turn_at = self._checked + self._gap
        if drain:
            self._floor = self._drained = self._count
            return Next.DRAIN
        return None if undone or (starved and any_judged_as_fed) else Next.STOP

    def _update(self) -> Update:
        clock, spans, pauses = self._clock, [], []
        # Waiting for the step of the update before leaves work queued, yet keeps the host from running far ahead.
        if self._checked_mark is not self._read_to:
            began = monotonic()
            clock.wait(self._checked_mark)
            self._paused_s += monotonic() - began  # or the next step would be given most of its span on the device
        self._checked_mark = self._unread[-1][1]
        while self._unread and clock.reached(self._unread[0][1]):
            count, mark, within = self._unread.popleft()
            paused = [(pause.kind, count - 1, clock.between(pause.begin, pause.end)) for pause in within]
            spans.append((count, self._earlier_s + clock.between(self._read_to, mark) - sum(s for *_, s in paused)))
            pauses += paused
            clock.recycle(self._read_to)
            self._read_to, self._earlier_s = mark, 0
        told, self._told = array("d", self._told).tobytes(), []
        state = self.rhythm, self._floor, self._drained, self._peers_starved
        return Update(told, spans, pauses, _card_memory(clock.device), *state)

    def report(self) -> Report:
        self._meter.send(None)
        report: Report = self._meter.recv()
        return report


def _card_memory(device: torch.device) -> tuple[int, int] | None:
    if device.type != "cuda":
        return None
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    torch.cuda.reset_peak_memory_stats(device)
    return allocated["peak"], allocated["current"]
