"""Hands a schedule's tasks to free nodes, and their outcomes to the record."""

import re
import shlex
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from scalesweep.analysis.diagnosis.flags import DISTURBED, FIT, SEARCH
from scalesweep.sweeps.config import grid
from scalesweep.sweeps.config.spec import Sweep
from scalesweep.sweeps.planners.schedule import Row, Schedule, Task
from scalesweep.sweeps.ray.cluster import Cluster
from scalesweep.sweeps.ray.placement import Nodes, Placement
from scalesweep.trainables.process.trial import Outcome
from scalesweep.trainables.vocabulary.errors import InputError, SweepError
from scalesweep.trainables.vocabulary.job import TIME, WRAPPED, Job, Measure

_ATTEMPTS = 3  # at a trial whose node or actor is lost
_LOOK_SECONDS, _NOTICE_SECONDS, _PATIENCE_SECONDS = 2, 30, 1800


class Progress(Protocol):
    def note(self, text: str) -> None: ...
    def trial(self, task: Task, row: Row, left: int) -> None: ...


@dataclass(frozen=True)
class Started:
    task: Task
    job: Job
    placement: Placement
    time: float = field(default_factory=time.monotonic)


class Dispatcher:
    def __init__(
        self,
        sweep: Sweep,
        schedule: Schedule,
        cluster: Cluster,
        nodes: Nodes,
        progress: Progress,
        save: Callable[[Task, Outcome, Placement | None], Row],
        seconds_left: Callable[[], float],
        sweep_id: str,
    ) -> None:
        self.cluster, self.nodes = cluster, nodes
        self._sweep, self._schedule, self._progress, self._save = sweep, schedule, progress, save
        self._seconds_left, self._sweep_id = seconds_left, sweep_id
        self._has_figure = False
        self._swept = tuple(grid.swept(sweep.points))
        self._waiting: list[Task] = []
        self._running = 0
        self._again: set[str] = set()  # trials that were disturbed once
        self._stays_busy = False  # one of them was again, and no trial has been quiet since
        self._losses: Counter[str] = Counter()
        self._modes: dict[tuple[int, str], tuple[str, ...]] = {}
        self._looked = self._noticed = self._active = time.monotonic()

    def has_work(self) -> bool:
        """Whether anything is running or still to start."""
        if self._over_budget():
            return bool(self._running)
        return bool(self._running or self._waiting or self._pull())

    def _over_budget(self) -> bool:
        return self._has_figure and self._seconds_left() < 0 and not self._sweep.tunes  # that keeps its own time

    def _pull(self) -> bool:
        while task := self._schedule.next():
            if not task.pruned:
                self._waiting.append(task)
                return True
            self._record(task, Outcome("pruned", task.pruned), None)
        return False

    def start(self) -> Started | None:
        while not self._over_budget():
            for task in list(self._waiting):
                if reason := self.nodes.why_not(task.point.settings):
                    self._waiting.remove(task)
                    self._record(task, Outcome("failed", f"{self._losses_told()} {reason}"), None)
                elif placement := self.nodes.take(task.point.settings):
                    self._waiting.remove(task)
                    self._running += 1
                    return Started(task, self._job(task, placement), placement)
            # Look a little ahead only for the sake of other kinds of card, or large trials would never get a turn.
            if len(self._waiting) >= max(1, 2 * len(self.nodes.accelerators) - 1):
                break
            if (self._running and not self.nodes.has_room()) or not self._pull():
                break
        return None

    def _job(self, task: Task, placement: Placement) -> Job:
        job = self._sweep.job(task.point, self.nodes.device, len(placement.shapes))
        measure = task.measure or _measure(job.measure, task.role)
        if (task.steps or task.stays) and job.command:  # or a vocabulary made from a set would differ in each process
            job = replace(job, variables={"PYTHONHASHSEED": "0", **job.variables})
        if task.patched:
            own = self._sweep.job(self._sweep.points[0], self.nodes.device, len(placement.shapes))
            passed = tuple(axis for axis in own.passed if own.settings.get(axis) == job.settings.get(axis))
            job = replace(job, command=own.command, passed=passed, patched=task.patched, adopts=True)
        return replace(
            job,
            swept=self._swept,
            measure=measure,
            budget_s=task.budget_s - (time.monotonic() - task.made),
            probe=task.probe,
            profile=task.probe and not (task.role or task.patched),  # a patch moves the lines
            kind=TIME if task.measure else task.role or TIME,
            seed=task.seed,
            stays=task.stays and bool(job.command),  # a workload is forked, and so starts at once
            continues=task.continues,
            steps=task.steps,
            sweep_id=self._sweep_id,
            give_up_below=task.give_up_below,
            modes=self._modes.get(_kind(task), job.modes),
        )

    def finish(self, started: Started, outcome: Outcome) -> None:
        self._release(started)
        if outcome.failed_on and not self.cluster.embedded:
            outcome = replace(outcome, error=_placed(outcome, self._sweep.target.folder))
        if outcome.status == "invalid":
            raise InputError(f"{self._sweep.source}: {outcome.error}")
        if outcome.status == "ok":
            self._has_figure |= started.task.role != FIT
            if WRAPPED in outcome.modes and not any(WRAPPED in modes for modes in self._modes.values()):
                self._progress.note("The script is one process, so its model is wrapped in DDP and its loader sharded.")
            self._modes[_kind(started.task)] = outcome.modes
            self._stays_busy = DISTURBED in outcome.flags and (self._stays_busy or started.task.name in self._again)
            if self._is_worth_another(started.task, outcome):
                self._again.add(started.task.name)
                others = outcome.figures["other_cores"]
                self._progress.note(f"Other processes used {others:.1f} cores during a trial, so it is measured again.")
                self._waiting.insert(0, started.task)  # which shows at once whether the host stays busy
                return
        self._record(started.task, outcome, started.placement)

    def _is_worth_another(self, task: Task, outcome: Outcome) -> bool:
        if DISTURBED not in outcome.flags or self._stays_busy:
            return False
        if self._sweep.pack or task.role == FIT:
            return False
        return bool(min(self._seconds_left() / 4, task.budget_s / 2.5) > outcome.figures["trial_s"])

    def lose(self, started: Started, cause: str) -> None:
        self._release(started)
        self._losses[started.task.name] += 1
        self._look()
        if self._losses[started.task.name] < _ATTEMPTS:
            self._progress.note(f"A trial was lost with its node or actor, and will run again: {cause}")
            self._waiting.append(started.task)
        else:
            error = f"The trial was lost {_ATTEMPTS} times with its node or actor: {cause}"
            self._record(started.task, Outcome("failed", error), started.placement)

    def _look(self) -> None:
        known = len(self.cluster.lost)
        self.nodes.update(self.cluster.shapes())
        for name in self.cluster.lost[known:]:
            self._progress.note(f"{name} has left the cluster. Check it, and see `ray monitor cluster.yaml`.")

    def _losses_told(self) -> str:
        return f"Nodes were lost during the sweep{': ' * bool(self.cluster.lost)}{', '.join(self.cluster.lost)}."

    def _release(self, started: Started) -> None:
        self._running -= 1
        self._active = time.monotonic()
        self.nodes.release(started.placement)

    def _record(self, task: Task, outcome: Outcome, placement: Placement | None) -> None:
        row = self._save(task, outcome, placement)
        self._schedule.tell(task, row)
        self._progress.trial(task, row, self._schedule.left() + self._running + len(self._waiting))

    def stranded(self, pending: list[Started]) -> Started | None:
        """Watches the trials that Ray has not placed yet. Returns one whose node has gone."""
        now = time.monotonic()
        if len(pending) < self._running:
            self._active = now
        if self.cluster.embedded or now - self._looked < _LOOK_SECONDS:
            return None
        self._looked = now
        self._look()
        if now - self._active > _PATIENCE_SECONDS:
            raise SweepError(
                f"No node came free in {_PATIENCE_SECONDS // 60} minutes. See `ray status`, then run again."
            )
        for started in pending:
            if self.nodes.overbooked(started.placement.shapes) or self._over_budget():
                return started
            absent = Counter(started.placement.shapes) - Counter(self.cluster.live.values())
            if now - max(started.time, self._noticed) > (
                _NOTICE_SECONDS if self._noticed > started.time or not absent else 0
            ):
                self._noticed = now
                what = "the autoscaler to add a node" if absent else "a node to start or to come free"
                self._progress.note(f"Waiting for {what}: {dict(started.placement.bundles[0])}")
        return None


def _placed(outcome: Outcome, folder: Path) -> str:
    """Its error, with the host, and the remedy for the commonest fault of a cluster."""
    host, error = outcome.failed_on, f"On {outcome.failed_on}: {outcome.error}"
    if not re.search("FileNotFoundError|ModuleNotFoundError|No such file|[Dd]ataset not found", error):
        return error
    copy = shlex.join(["rsync", "-a", "data/", f"{host}:{folder}/data/"])
    return f"{error}\nWhat git ignores never reaches {host}. Install what is missing there, or copy it, as in: {copy}"


def _measure(usual: Measure, role: str | None) -> Measure:
    if role == FIT:
        return replace(usual, min_seconds=0.001, max_seconds=0.001)
    return replace(usual, max_seconds=min(usual.max_seconds, 2 * usual.min_seconds)) if role == SEARCH else usual


def _kind(task: Task) -> tuple[int, str]:
    """Points that need their ranks started the same way."""
    return task.point.settings["gpus"], repr((task.point.params, task.point.settings["strategy"]))
