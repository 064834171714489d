"""`search: best`: one look at each point that could win, more at the contenders, and fresh trials of the winner."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from scalesweep.analysis.diagnosis.flags import SEARCH, has, is_sound
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.config.spec import Sweep
from scalesweep.sweeps.planners.evidence import Evidence, arithmetic, is_starved
from scalesweep.sweeps.planners.schedule import OUT_OF_TIME, Row, Task

_WORTH_A_TRIAL = 1.015  # a smaller lead is not worth finding
_GIVE_UP = 0.85  # of the leader
_FAR_BEHIND = 0.8
_SIGMAS = 2.2
_USUAL_NOISE = {False: 0.02, True: 0.05}  # between repeats, until they show their own; by whether the loader starves
_LEAST_REMATCHES, _REMATCH_SHARE = 4, 0.09  # for each repeat after the first; the share is of the sweep's points


class Search:
    def __init__(
        self, sweep: Sweep, points: Sequence[Point], done: Mapping[str, Row], seconds_left: Callable[[], float]
    ) -> None:
        self._sweep, self._points, self._seconds_left = sweep, points, seconds_left
        self._evidence = Evidence(points, sweep.objective == "cost")
        self._fresh: defaultdict[str, list[Row]] = defaultdict(list)  # by point: trials that took no part in choosing
        self._repeats: Counter[str] = Counter()  # by point: the next number
        self._running: dict[str, Task] = {}
        self._aside: dict[str, Point] = {}  # ruled out for now; the leader may yet turn out to have been lucky
        self._winner: Point | None = None
        by_id = {point.id: point for point in points}
        for row in done.values():
            if point := by_id.get(row["point"]):
                self.tell(Task(point, row["repeat"], role=SEARCH if has(row, SEARCH) else None), row)
        for name, rows in self._fresh.items():  # a full grid's trials are as good as a look
            for row in rows if name not in self._evidence.trials else ():
                self._evidence.add(by_id[name], row)
        seen = self._evidence.trials.keys() | self._evidence.dead
        self._queue = deque(sorted((point for point in points if point.id not in seen), key=_promise, reverse=True))

    def next(self) -> Task | None:
        if self._winner is None:
            leader = max(self._evidence.alive(), key=self._evidence.score, default=None)
            if not (leader and self._must_finish(leader)) and (point := self._candidate(leader)):
                return self._look(point, leader)
            if self._running:
                return None
            self._winner = leader
        return self._confirmation() or self._leftover()

    def tell(self, task: Task, row: Row) -> None:
        point = task.point
        self._running.pop(task.name, None)
        if task.pruned:
            return
        self._repeats[point.id] = max(self._repeats[point.id], task.repeat + 1)
        self._aside.pop(point.id, None)
        if not (row["samples_per_s"] and is_sound(row)):
            self._evidence.fail(point, row)
            self._winner = None if point is self._winner else self._winner
        elif task.role:
            self._evidence.add(point, row)
        else:
            self._fresh[point.id].append(row)

    def left(self) -> int:
        if self._winner:
            return max(0, self._sweep.repeats - len(self._fresh[self._winner.id]) - len(self._running))
        looks = len(self._evidence.trials)
        return len(self._queue) * (looks + 1) // (looks + 2 + len(self._aside)) + self._sweep.repeats + 1

    def _look(self, point: Point, leader: Point | None) -> Task:
        rate = self._evidence.score(leader) / self._evidence.weight(point) if leader else 0
        return self._start(Task(point, self._repeats[point.id], True, _GIVE_UP * rate, SEARCH))

    def _start(self, task: Task) -> Task:
        self._repeats[task.point.id] += 1
        self._running[task.name] = task
        return task

    def _must_finish(self, leader: Point) -> bool:
        """Keeps time to measure the winner afresh, but no more than a third of the budget."""
        needed = (self._sweep.repeats + 1) * self._evidence.trials[leader.id][-1]["trial_s"]
        return bool(self._seconds_left() < min(needed, (self._sweep.budget_seconds or 0) / 3))

    def _against(self, point: Point, leader: Point | None) -> str | None:
        return self._evidence.against(point, _WORTH_A_TRIAL * self._evidence.score(leader) if leader else 0)

    def _candidate(self, leader: Point | None) -> Point | None:
        while self._queue:
            if not self._against(point := self._queue.popleft(), leader):
                return point
            self._aside[point.id] = point
        if leader and (contender := self._contender(leader)):
            return contender
        for point in sorted(self._aside.values(), key=_promise, reverse=True):
            if not self._against(point, leader):
                return self._aside.pop(point.id)
        return None

    def _contender(self, leader: Point) -> Point | None:
        """Of the leader and the point most likely to beat it, the one that is less well known."""
        evidence, alive = self._evidence, self._evidence.alive()
        rematches = sum(len(evidence.trials[point.id]) - 1 for point in alive) + len(self._running)
        if rematches >= (self._sweep.repeats - 1) * max(_LEAST_REMATCHES, _REMATCH_SHARE * len(self._points)):
            return None
        noise = _noise([evidence.trials[point.id] for point in alive])

        def doubt(point: Point) -> float:
            rows = evidence.trials[point.id]
            own = min(rows[0]["window_margin"] or 0.1, 0.1) / 2 if len(rows) == 1 else 0
            pending = sum(task.point is point for task in self._running.values())
            return max(own, noise[is_starved(rows[0])]) / math.sqrt(len(rows) + pending)

        def sigmas_behind(point: Point) -> float:
            gap = math.log(_WORTH_A_TRIAL * evidence.score(leader) / evidence.score(point))
            return gap / math.hypot(doubt(point), doubt(leader))

        rival = min((point for point in alive if point is not leader), key=sigmas_behind, default=None)
        return max(leader, rival, key=doubt) if rival and sigmas_behind(rival) < _SIGMAS else None

    def _confirmation(self) -> Task | None:
        """The winner's repeats, and the grid's first point to show the gain: once, if that is plain."""
        if self._winner is None:
            return None
        first, behind = self._points[0], _FAR_BEHIND * self._evidence.score(self._winner)
        close = any(row["samples_per_s"] * self._evidence.weight(first) > behind for row in self._fresh[first.id])
        for point, wanted in ((self._winner, self._sweep.repeats), (first, self._sweep.repeats if close else 1)):
            begun = len(self._fresh[point.id]) + sum(task.point is point for task in self._running.values())
            if begun < wanted and point.id not in self._evidence.dead and self._seconds_left() > 0:
                return self._start(Task(point, self._repeats[point.id], self._sweep.diagnose and not begun))
        return None

    def _leftover(self) -> Task | None:
        while not self._running and (self._aside or self._queue):
            point = self._aside.popitem()[1] if self._aside else self._queue.pop()
            if not self._repeats[point.id]:
                return Task(point, 0, pruned=self._against(point, self._winner) or OUT_OF_TIME)
        return None


def _noise(trials: list[list[Row]]) -> dict[bool, float]:
    """The relative spread between repeats, pooled over the points."""
    found = {}
    for starved, usual in _USUAL_NOISE.items():
        logs = [[math.log(row["samples_per_s"]) for row in rows] for rows in trials if is_starved(rows[0]) == starved]
        squares = sum((value - sum(each) / len(each)) ** 2 for each in logs for value in each)
        found[starved] = math.sqrt((usual**2 + squares) / (1 + sum(len(each) - 1 for each in logs)))
    return found


def _promise(point: Point) -> tuple[Any, ...]:
    """The order of the looks.

    The best feed comes first, since it shows what the card can do. Then what is quick to start, and usually fast.
    """
    s = point.settings
    feed = {"device": 2, "pinned": 1}.get(s["data"], 0), s["workers"], s["persistent_workers"], s["pin_memory"]
    device = s["gpus"], arithmetic(point), s["channels_last"], not s["read_loss"], s["strategy"] == "ddp"
    order = *feed, s["prefetch_factor"], not s["cudnn_benchmark"], *device, s["batch_per_gpu"]
    return tuple(value or 0 for value in order)
