"""`batch_per_gpu: max`: finds each largest batch by trying, then hands the points to another schedule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from scalesweep.analysis.diagnosis.flags import FIT, has
from scalesweep.sweeps.config.grid import MAX, Point
from scalesweep.sweeps.planners.schedule import Row, Schedule, Task
from scalesweep.trainables.vocabulary.axes import FEED_AXES

_FIRST, _GROWTH, _LIMIT = 32, 4, 2**24
_USUAL_TRIES = 12


class Largest:
    def __init__(
        self,
        points: Sequence[Point],
        done: Mapping[str, Row],
        then: Callable[[Sequence[Point], Mapping[str, Row]], Schedule],
    ) -> None:
        self._asked, self._then = points, then
        self._rows = dict(done)
        self._open = [point for point in points if point.settings["batch_per_gpu"] == MAX]
        self._found: dict[str, int] = {}  # by family; 0 where no batch trains
        self._running: set[str] = set()  # families being tried, and the other schedule's tasks
        self._schedule: Schedule | None = None
        if not self._open:
            self._schedule = self._hand_over()

    def next(self) -> Task | None:
        for point in self._open:
            if point.family not in self._found and point.family not in self._running and (batch := self._try(point)):
                self._running.add(point.family)
                return Task(point.with_batch(batch), 0, role=FIT)
        if self._schedule is None:
            if self._running:
                return None
            self._schedule = self._hand_over()
        if task := self._schedule.next():
            self._running.add(task.name)
        return task

    def tell(self, task: Task, row: Row) -> None:
        family = task.point.family
        self._running.discard(family if task.role == FIT else task.name)
        if not task.pruned:
            self._rows[task.name] = row
        if row["status"] == "oom" and self._found.get(family) == task.point.settings["batch_per_gpu"]:
            del self._found[family]  # it lasted a few steps, but not a whole trial
            self._schedule = None
        elif self._schedule and task.role != FIT:
            self._schedule.tell(task, row)

    def left(self) -> int:
        if self._schedule:
            return self._schedule.left()
        return _USUAL_TRIES * (len(self._open) - len(self._found)) + len(self._asked)

    def _hand_over(self) -> Schedule:
        points = {point.id: point for point in map(self._sized, self._asked) if point}
        return self._then(list(points.values()), {name: row for name, row in self._rows.items() if not has(row, FIT)})

    def _sized(self, point: Point) -> Point | None:
        if point.settings["batch_per_gpu"] != MAX:
            return point
        return point.with_batch(batch) if (batch := self._found[point.family]) else None

    def _try(self, point: Point) -> int | None:
        """The next batch to try. When there is none, the answer has been noted."""
        sizes = {row["batch_per_gpu"] for row in self._rows.values() if row["batch_per_gpu"]}
        ids = {point.with_batch(size).id: size for size in sizes}
        tried = [(ids[row["point"]], row) for row in self._rows.values() if row["point"] in ids]
        high = min((size for size, row in tried if not row["samples_per_s"]), default=_LIMIT)
        low = max((size for size, row in tried if row["samples_per_s"] and size < high), default=0)
        broken = not low and any(row["status"] in ("failed", "timeout", "skipped") for _, row in tried)
        if broken or high - low == 1:
            self._found[point.family] = low
            return None
        # Another feed seldom moves the edge, so two tries confirm it.
        hints = [self._found.get(other.family) for other in self._open if _unfed(other) == _unfed(point)]
        guesses = [size for hint in hints if hint for size in (hint, hint + 1)]
        if high == _LIMIT:
            guesses.append(max(_FIRST, _GROWTH * low))
        return next((size for size in guesses if low < size < high), (low + high) // 2)


def _unfed(point: Point) -> str:
    return replace(point, settings={**point.settings, **dict.fromkeys(FEED_AXES)}).id
