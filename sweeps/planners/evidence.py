"""What a search's trials say of the points it has not run. Nothing here assumes that similar batch sizes run alike."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from scalesweep.sweeps.config import grid
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.planners.schedule import Row
from scalesweep.trainables.vocabulary.axes import BATCH_AXES, FEED_AXES, LOADER_AXES, label

_DEVICE: tuple[str, ...] = ("precision", "cudnn_benchmark", "channels_last", "compile", "read_loss", "sync_batchnorm")
_DEVICE += ("fused_optimizer", "cuda_graphs")
_REASONS = {
    LOADER_AXES: "It would not win even if it never waited for data, so other loader settings cannot help.",
    FEED_AXES: "It would not win even with its batches on the device, so another way to feed them cannot help.",
    _DEVICE: "Its loader cannot deliver fast enough to win, so nothing on the GPU can help.",
}
_FEWER_WORKERS = (*_DEVICE, "workers")
_WORKERS_HELP = 1.05  # how much faster more workers must be, to rule out fewer
_HANDOVER_MS = 4  # of a step's wait, what a batch that is ready may still take to arrive from its worker
_CLEARLY, _PAIRS = 1.3, 3  # a value loses clearly when another is this much faster in all of at least this many pairs


def _wait_ms(row: Row) -> float:
    """Apart from restarts."""
    return float(row["wait_ms"] - row["restart_ms"])


def is_starved(row: Row) -> bool:
    """Whether the loader's workers set the pace. Restarts do not count: a faster card still shortens such an epoch."""
    step, wait = row["step_ms"] - row["restart_ms"], _wait_ms(row)
    return bool(row["workers"]) and wait > 0.1 * step + _HANDOVER_MS and step > 1.1 * (row["replay_host_ms"] or 0)


def arithmetic(point: Point) -> int:
    """Higher for a precision that is usually faster."""
    return {"bf16": 3, "fp16": 3, "tf32": 2, "fp32": 0}.get(point.settings["precision"], 1)


class Evidence:
    def __init__(self, points: Sequence[Point], by_cost: bool) -> None:
        self.trials: dict[str, list[Row]] = {}  # by point
        self.dead: set[str] = set()
        self._by_cost = by_cost
        follows = "batch_per_gpu" if all(point.scaling == "strong" for point in points) else "global_batch"
        self._axes = [name for name in (grid.swept(points) if points else []) if name != follows]
        self._kin: defaultdict[Any, list[Point]] = defaultdict(list)
        self._measured: list[Point] = []
        self._too_large: defaultdict[Any, float] = defaultdict(lambda: math.inf)
        for point in points:
            for free in (*_REASONS, _FEWER_WORKERS, *((axis,) for axis in self._axes)):
                self._kin[self._key(point, free)].append(point)

    def _key(self, point: Point, free: tuple[str, ...]) -> Any:
        """The same for points that differ only in the axes that are free."""
        return free, *(repr(point.settings[name]) for name in self._axes if name not in free)

    def add(self, point: Point, row: Row) -> None:
        if point.id not in self.trials:
            self._measured.append(point)
        self.trials.setdefault(point.id, []).append(row)

    def fail(self, point: Point, row: Row) -> None:
        self.dead.add(point.id)
        if row["status"] == "oom" and (batch := point.settings["batch_per_gpu"]):
            key = self._memory_key(point, on_card="CUDA" in row["error"])
            self._too_large[key] = min(batch, self._too_large[key])

    def _memory_key(self, point: Point, on_card: bool) -> Any:
        return point.settings["gpus"], self._key(point, (*BATCH_AXES, *LOADER_AXES) if on_card else BATCH_AXES)

    def alive(self) -> list[Point]:
        return [point for point in self._measured if point.id not in self.dead]

    def weight(self, point: Point) -> float:
        """Turns samples/s into the objective."""
        return 1 / point.settings["gpus"] if self._by_cost else 1

    def score(self, point: Point) -> float:
        return statistics.fmean(row["samples_per_s"] for row in self.trials[point.id]) * self.weight(point)

    def against(self, point: Point, target: float) -> str | None:
        """Why a point cannot beat the target score, if there is a reason."""
        limit = min(self._too_large[self._memory_key(point, on_card)] for on_card in (False, True))
        if (point.settings["batch_per_gpu"] or 0) >= limit:
            return f"The same model settings ran out of memory at batch_per_gpu={limit}."
        for free, reason in _REASONS.items():
            for other in self._known(self._kin[self._key(point, free)]):
                ceilings = [_ceiling(row, free) for row in self.trials[other.id]]
                if statistics.fmean(ceilings) * self.weight(point) < target:
                    return reason
        if self._too_few_workers(point, target):
            return "At least as many workers kept the job waiting, and more were faster."
        return next(self._clear_losses(point), None)

    def _too_few_workers(self, point: Point, target: float) -> bool:
        """Too many workers can be slow as well, so a wait counts only where more of them were faster."""
        return any(
            more.id in self.trials
            and 0 < (point.settings["workers"] or 0) <= short.settings["workers"] < more.settings["workers"]
            and _WORKERS_HELP * self.score(short) < min(target, self.score(more))
            and all(_wait_ms(row) > _HANDOVER_MS for row in self.trials[short.id])
            for short in self._kin[self._key(point, _FEWER_WORKERS)]
            if short.id in self.trials
            for more in self._kin[self._key(short, ("workers",))]
        )

    def _known(self, points: Iterable[Point]) -> Iterator[Point]:
        return (point for point in points if point.id in self.trials and point.id not in self.dead)

    def _clear_losses(self, point: Point) -> Iterator[str]:
        """One of the point's values lost every time, beside each of its other values: so no interaction is missed."""
        for axis in self._axes:
            alike = [other for other in self._known(self._measured) if other.settings[axis] == point.settings[axis]]
            for rival in self._kin[self._key(point, (axis,))]:
                if rival is point or rival.id in self.dead:
                    continue
                # A poorer feed can hide a difference but not reverse it, so it need not have been tried. Nor need
                # cudnn.benchmark, which is slow to start, for a precision that lost to one that usually beats it.
                expected = arithmetic(rival) > arithmetic(point)
                excused = [axis] if axis in FEED_AXES else [axis, *FEED_AXES]
                if expected:
                    excused.append("cudnn_benchmark")
                others = [name for name in self._axes if name not in excused]
                pairs = [
                    (mine, theirs)
                    for mine in alike
                    for theirs in self._known(self._kin[self._key(mine, (axis,))])
                    if theirs.settings[axis] == rival.settings[axis]
                ]
                if (
                    len(pairs) >= (_PAIRS - 1 if expected else _PAIRS)
                    and all(self.score(theirs) > _CLEARLY * self.score(mine) for mine, theirs in pairs)
                    and all(any(mine.settings[name] == point.settings[name] for mine, _ in pairs) for name in others)
                ):
                    winner, loser = (label({axis: each.settings[axis]}) for each in (rival, point))
                    yield f"{winner} was over {_CLEARLY}x better than {loser} wherever both ran."


def _ceiling(row: Row, free: tuple[str, ...]) -> float:
    """The most samples/s that any values of the free axes could give."""
    step, wait, rate = row["step_ms"], row["wait_ms"], row["samples_per_s"]
    if row["status"] == "pruned":  # cut short, so only roughly known
        rate *= 1 + min(row["window_margin"] or 1, 0.25)
    if free == _DEVICE:
        least = step if is_starved(row) else wait
    elif free == LOADER_AXES:
        least = min(step - wait, row["replay_host_ms"] or step)
    else:
        least = min(step - wait, row["replay_device_ms"] or 0)
    return float(rate * step / least) if least > 0 else math.inf
