"""The trials of a tuning: those that are done, what another would cost, and the budget that none may overrun."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

from scalesweep.analysis.record.tuning import AS_IT_IS
from scalesweep.analysis.stats import runs
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.config.spec import Sweep
from scalesweep.sweeps.planners.schedule import Row, Task, trial_name
from scalesweep.trainables.vocabulary.axes import AXES, label, share_a_process

LOOK = "try"  # the tag of a lever's first trial
_END_SECONDS = 7  # for MLflow and the report
_STOP_SECONDS, _STOP_SHARE = 5, 0.02  # to stop a trial with many workers; of the budget, if that is less
_MOST_RESTARTS_SECONDS = 8  # a longer warm-up held something else, which is counted as start-up


class OutOfTime(Exception):
    pass


class Trials:
    def __init__(
        self, sweep: Sweep, done: Mapping[str, Row], stored: Mapping[str, Row], seconds_left: Callable[[], float]
    ) -> None:
        """`done` are those of the `stored` that need not run again."""
        self.sweep, self.base, self.rows, self.stored = sweep, sweep.points[0], dict(done), dict(stored)
        self._seconds_left = seconds_left
        self._waiting: Point | None = None  # whose process is still there
        self.replays: Row | None = None
        looks = {
            name: row for name, row in stored.items() if name == trial_name(row["point"], LOOK, 0) and name not in done
        }
        self._failed = {name: row for name, row in looks.items() if row["status"] != "timeout"}

    @contextlib.contextmanager
    def replaying(self, goal: Row) -> Iterator[None]:
        """On the way to this first trial of a stored proof, nothing new has time, and a look that failed stands."""
        done, self.rows, self.replays = self.rows, self.rows | self._failed, goal
        yield
        self.rows, self.replays = done, None

    def left_s(self) -> float:
        if self.replays:
            return 0
        return self._seconds_left() - _END_SECONDS - min(_STOP_SECONDS, _STOP_SHARE * (self.sweep.budget_seconds or 0))

    def run(self, task: Task, needed_s: float = 0) -> Generator[Task, Row, Row]:
        """A stored row is returned at once. Raises OutOfTime, unless the trial ends by its own `budget_s`."""
        if task.name not in self.rows:
            if (left_s := self.left_s()) <= needed_s and self.rows:  # the first trial's row says what is lacking
                raise OutOfTime
            row = yield replace(task, budget_s=min(task.budget_s, left_s))
            self._waiting = task.point if task.stays and row["status"] in ("ok", "skipped") else None
            if row["status"] == "timeout" and left_s <= min(task.budget_s, self.sweep.measure.timeout_seconds):
                raise OutOfTime
            self.rows[task.name] = row
        return self.rows[task.name]

    def start_s(self, point: Point | None = None) -> float:
        """The script's shortest so far, or the point's. The first has filled the disk's and the compiler's caches."""
        rows = [row for row in self.rows.values() if not point or row["point"] == point.id]
        started = [row for row in rows if row.get("startup_s") is not None]
        return min((float(runs.trial_start_s(row)) for row in started), default=0)

    def is_live(self, point: Point, other: Point | None = None) -> bool:
        """Whether it can be tried without a start: in the other's process, or else in the one that waits."""
        other = other or self._waiting
        is_hosted = bool(self.sweep.target.command) and all((row["nodes"] or 1) == 1 for row in self.rows.values())
        return is_hosted and other is not None and share_a_process(point.settings, other.settings)

    def window_s(self, continues: bool) -> float:
        """Repeats, not a long window, are what narrows an interval. Within one process, windows vary less."""
        return float(self.sweep.measure.min_seconds / (2 if continues else 1))

    def timed(self, point: Point, repeat: int, tag: str, purpose: str, **more: Any) -> Task:
        usual, least = self.sweep.measure, self.window_s(more.get("continues", False))
        measure = replace(usual, min_seconds=least, max_seconds=min(usual.max_seconds, 1.5 * least))
        return Task(point, repeat, tag=tag, purpose=purpose, measure=measure, changes=self.name(point), **more)

    def changes(self, point: Point) -> dict[str, Any]:
        changed = {name: value for name, value in point.settings.items() if value != self.base.settings[name]}
        in_use = [name for name in changed if name != "global_batch" and AXES[name].matters(point.settings)]
        return {name: changed[name] for name in in_use}

    def name(self, point: Point) -> str:
        return label(self.changes(point)) or AS_IT_IS


def stepping_s(row: Row) -> float:
    """What a trial like this one spends on its warm-up and window."""
    pauses_s = sum(row.get(name) or 0 for name in ("validation_s", "checkpoint_s"))
    warming_s = row["warmup_steps"] * row["step_ms"] / 1000
    if row["workers"]:  # they are started again, and may take a while to stop
        warming_s = max(warming_s, min(_MOST_RESTARTS_SECONDS, (row.get("warmup_s") or 0) - (row.get("switch_s") or 0)))
    return float(warming_s + row["window_steps"] * row["step_ms"] / 1000 + pauses_s)


def added_s(row: Row, before: Row) -> float:
    """How much longer it took to get going than a trial with fewer levers."""
    if (switch_s := row.get("switch_s")) is not None:
        return float(switch_s)
    return max(0.0, float(runs.trial_start_s(row) - runs.trial_start_s(before)))
