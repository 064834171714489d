"""What a schedule is, and the order of a full grid's trials."""

import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from scalesweep.analysis.diagnosis.flags import SEARCH, has
from scalesweep.sweeps.config.grid import Point
from scalesweep.trainables.vocabulary.job import Measure

Row = Mapping[str, Any]
OUT_OF_TIME = "budget_seconds ran out first. Run again to go on."


@dataclass(frozen=True)
class Task:
    """A trial to run, or to record as pruned without running it."""

    point: Point
    repeat: int
    probe: bool = False
    give_up_below: float = 0
    role: str | None = None  # SEARCH, FIT or VERIFY for a brief trial that only serves to choose; it becomes a flag
    pruned: str | None = None
    tag: str = ""  # sets it apart from the point's plain repeats
    purpose: str | None = None  # in words
    measure: Measure | None = None  # in place of its role's
    budget_s: float = math.inf  # from when it was made
    made: float = field(default_factory=time.monotonic, init=False, compare=False)  # anew by `replace`
    steps: int = 0  # these four as in a `Job`
    seed: int = 0
    stays: bool = False
    continues: bool = False
    changes: str = ""  # names the curve of its verified steps
    patched: Mapping[str, bytes] = field(default_factory=dict)  # files that must bring the point about by themselves

    @property
    def name(self) -> str:
        return trial_name(self.point.id, self.tag, self.repeat)


def trial_name(point: str, tag: str, repeat: int) -> str:
    return f"{point}-{tag}{repeat}"


class Schedule(Protocol):
    def next(self) -> Task | None:
        """None if there is nothing to start until a running task has been told of, or ever."""

    def tell(self, task: Task, row: Row) -> None: ...

    def left(self) -> int:
        """About how many tasks are yet to be handed out."""


class FullGrid:
    """Every point, a round for each repeat, each round shuffled so that drift does not favour any setting."""

    def __init__(self, points: Sequence[Point], repeats: int, diagnose: bool, done: Mapping[str, Row]) -> None:
        self._diagnose = diagnose
        self._ended: set[str] = set()  # points that more repeats cannot help
        self._probed: set[str] = set()
        self._fitting: set[str] = set()  # points that have given a figure
        self._too_large: dict[str, int] = {}  # by family: the least batch that ran out of memory
        self._queue: deque[Task] = deque()
        shuffler = random.Random(0)
        for repeat in range(repeats):
            order = shuffler.sample(list(points), len(points))
            # Trials of one size of placement follow each other, so that Tune can keep its actors.
            order.sort(key=lambda point: point.settings["nodes"] or 0)
            for point in order if repeat else _smaller_batches_first(order):
                task = Task(point, repeat)
                if task.name in done and not has(done[task.name], SEARCH):
                    self.tell(task, done[task.name])
                else:
                    self._queue.append(task)
        self._queue = deque(task for task in self._queue if task.point.id not in self._ended)

    def next(self) -> Task | None:
        while self._queue:
            task = self._queue.popleft()
            point = task.point
            if point.id in self._ended:
                continue
            limit = self._too_large.get(point.family)
            if limit and point.settings["batch_per_gpu"] > limit and point.id not in self._probed | self._fitting:
                return Task(point, task.repeat, pruned=f"The same settings ran out of memory at batch_per_gpu={limit}.")
            probe = self._diagnose and point.id not in self._probed
            self._probed.add(point.id)
            return Task(point, task.repeat, probe)
        return None

    def tell(self, task: Task, row: Row) -> None:
        point, batch = task.point, task.point.settings["batch_per_gpu"]
        if row["status"] == "ok":
            if task.probe or row.get("replay_host_ms") or row.get("kernel_ms"):
                self._probed.add(point.id)
            self._fitting.add(point.id)
            return
        if task.probe:
            self._probed.discard(point.id)
        if row["status"] != "failed":
            self._ended.add(point.id)
        if row["status"] == "oom" and batch:
            self._too_large[point.family] = min(batch, self._too_large.get(point.family) or batch)

    def left(self) -> int:
        return len(self._queue)


def _smaller_batches_first(points: list[Point]) -> list[Point]:
    """Keeps the places of each family, and fills them in order of batch."""
    families = defaultdict(list)
    for point in sorted(points, key=lambda point: -(point.settings["batch_per_gpu"] or 0)):
        families[point.family].append(point)
    return [families[point.family].pop() for point in points]
