"""`scalesweep tune`: try what the diagnosis suggests, keep what is faster and learns the same, then prove the gain.

The plan is a generator, which yields a task and is sent its row. A stored row is returned at once, so a second run
replays the first and goes on where that stopped.
"""

import json
import math
import statistics
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from scalesweep.analysis.diagnosis.flags import FLAGS, SEARCH, VERIFY, has
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.tuning import AS_IT_IS, Recipe
from scalesweep.analysis.report import digits
from scalesweep.analysis.stats import intervals
from scalesweep.sweeps.config import freedom
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.config.spec import Sweep
from scalesweep.sweeps.planners.remedies import Remedy, remedies
from scalesweep.sweeps.planners.schedule import Row, Task
from scalesweep.sweeps.planners.verification import Verdict, Verifier
from scalesweep.vocabulary.axes import AXES, label

_WORTH, _PROVEN = 1.05, 1.02  # the least gain of one lever in its look, and of the recipe at the low end
_AGAIN = 1.5  # a lever that gained nothing is tried again once the rest has become this much faster
_HIDDEN = 0.9  # one that cut the kernels to this, and still gained nothing, is tried again after any gain
_PAIRS, _CLOSE_PAIRS, _CLEAR = 3, 5, 1.1
_END_SECONDS = 10  # for MLflow and the report
_DISQUALIFYING = {
    "nonfinite_loss": "The loss overflowed, or became NaN.",
    "skipped_steps": "The gradients overflowed, so the scaler skipped over a tenth of the steps.",
    "skipped_batches": "The script gave up batches, as after running out of memory.",
    "recompiles": FLAGS["recompiles"],
}


@dataclass(frozen=True)
class _Stage:
    """The script with the levers kept so far."""

    point: Point
    row: Row
    added: Mapping[str, Any]
    verdict: Verdict


@dataclass(frozen=True)
class _Rejection:
    settings: Mapping[str, Any]
    reason: str
    status: str = "ok"
    until: float = math.inf  # the rate above which it is worth another try


class Tune:
    def __init__(
        self, sweep: Sweep, device: str, folder: Folder, done: Mapping[str, Row], seconds_left: Callable[[], float]
    ) -> None:
        self.recipe: Recipe | None = None  # once the plan has ended, if the script ran
        self._sweep, self._device, self._folder, self._seconds_left = sweep, device, folder, seconds_left
        self._base, self._rows = sweep.points[0], dict(done)
        self._stages: list[_Stage] = []
        self._rejected: dict[str, _Rejection] = {}  # by the lever's label
        self._left = 0
        self._plan = self._tune()
        self._task = next(self._plan, None)

    def next(self) -> Task | None:
        task, self._task = self._task, None
        return task

    def tell(self, task: Task, row: Row) -> None:
        try:
            self._task = self._plan.send(row)
        except StopIteration:
            self._left = 0

    def left(self) -> int:
        return self._left

    def _run(self, task: Task) -> Generator[Task, Row, Row]:
        if task.name not in self._rows:
            self._rows[task.name] = yield task
        return self._rows[task.name]

    def _changes(self, point: Point) -> dict[str, Any]:
        changed = {name: value for name, value in point.settings.items() if value != self._base.settings[name]}
        in_use = [name for name in changed if name != "global_batch" and AXES[name].matters(point.settings)]
        return {name: changed[name] for name in in_use}

    def _name(self, point: Point) -> str:
        return label(self._changes(point)) or AS_IT_IS

    def _timed(self, point: Point, repeat: int, tag: str, purpose: str, **more: Any) -> Task:
        """Repeats, not a long window, are what narrows an interval."""
        usual = self._sweep.measure
        measure = replace(usual, max_seconds=min(usual.max_seconds, 1.5 * usual.min_seconds))
        return Task(point, repeat, tag=tag, purpose=purpose, measure=measure, **more)

    def _tune(self) -> Generator[Task, Row, None]:
        first = yield from self._run(self._timed(self._base, 0, "first", AS_IT_IS, probe=True))
        if not first["samples_per_s"]:
            return
        recipe = Recipe(self._device, self._base.id, pinned=freedom.pinned(self._base))
        recipe.samples_per_s = recipe.samples_per_s_before = first["samples_per_s"]
        self._stages.append(_Stage(self._base, first, {}, Verdict(None)))
        verifier = Verifier(first, self._folder, "order" in self._sweep.allow, self._run, self._name)
        if has(first, "nonfinite_loss"):
            recipe.cautions.append("The script's own loss is not finite, so no change could be verified.")
        else:
            yield from self._explore(verifier, recipe)
        if len(self._stages) > 1:
            recipe.dataset = verifier.dataset
            yield from self._prove(recipe, verifier.steps)
        recipe.rejected[:0] = [{"settings": each.settings, "reason": each.reason} for each in self._rejected.values()]
        self.recipe = recipe

    def _open(self) -> Iterator[Remedy]:
        """What is still worth a trial from the latest stage, most promising first."""
        stage = self._stages[-1]
        suggested = remedies(stage.row, self._stages[0].row, self._sweep.budget_seconds or math.inf)
        listed = [Remedy(settings, 0) for settings in freedom.listed(self._sweep)]
        held = {label(each.added) for each in self._stages}
        for remedy in (*listed, *suggested):
            settings = remedy.settings if remedy in listed else freedom.permitted(self._sweep, remedy.settings)
            if not settings or label(settings) in held:
                continue
            axis, value = next(iter(settings.items()))
            if any(each.row[axis] == value for each in self._stages):  # it is in effect, or has been bettered
                continue
            before, other = self._rejected.get(_lever(settings)), remedy.after
            if before and stage.row["samples_per_s"] <= before.until:
                continue
            if other and getattr(self._rejected.get(label({other[0]: other[1]})), "status", None) != other[2]:
                continue
            if not stage.point.changed(settings).conflict(self._device):
                yield replace(remedy, settings=settings)

    def _cost(self, point: Point) -> float:
        """Seconds for a trial of it, now that caches are warm."""
        rows = [row for row in self._rows.values() if row["point"] == point.id and row["trial_s"]]
        window = self._sweep.measure.min_seconds
        return float(min(row["trial_s"] + window * has(row, VERIFY) for row in rows))

    def _spare_seconds(self) -> float:
        """For one look, if its verification and the final pairs are still to fit."""
        plain, best = self._cost(self._base), self._cost(self._stages[-1].point)
        recorded = sum(row["point"] == self._base.id and has(row, VERIFY) for row in self._rows.values())
        references = max(0, 2 - recorded) * plain
        return self._seconds_left() - best - references - _PAIRS * (plain + best) - _END_SECONDS

    def _explore(self, verifier: Verifier, recipe: Recipe) -> Generator[Task, Row, None]:
        cost = self._cost(self._base)
        if any(self._open()) and self._spare_seconds() < cost < self._seconds_left() - _END_SECONDS:
            yield from verifier.prepare(self._base)  # a cold first trial, with its probes, overstates the others
        while candidates := list(self._open()):
            remedy, stage, spare = candidates[0], self._stages[-1], self._spare_seconds()
            self._left, lever = len(candidates) + 2 * _PAIRS, _lever(remedy.settings)
            if remedy.refusal:
                self._rejected[lever] = _Rejection(remedy.settings, remedy.refusal)
                continue
            point = stage.point.changed(remedy.settings)
            task = self._timed(point, 0, "try", f"try {self._name(point)}", role=SEARCH, probe=True, timeout_s=spare)
            if task.name in self._rows or spare > self._cost(stage.point):
                row = yield from self._run(task)
                if row["status"] != "timeout" or spare >= self._sweep.measure.timeout_seconds:
                    yield from self._judge(remedy.settings, point, row, verifier)
                    continue
            recipe.untried = [each.settings for each in candidates]
            missing = 2 * len(candidates) * self._cost(stage.point) - min(0, spare)
            recipe.budget_needed_s = 60 * math.ceil(((self._sweep.budget_seconds or 0) + missing) / 60)
            return

    def _judge(
        self, settings: dict[str, Any], point: Point, row: Row, verifier: Verifier
    ) -> Generator[Task, Row, None]:
        lever, before = _lever(settings), self._stages[-1].row
        raised = [reason for flag, reason in _DISQUALIFYING.items() if has(row, flag) and not has(before, flag)]
        if has(row, f"no_effect:{next(iter(settings))}"):
            raised.append("It has nothing to act on here.")
        if not row["samples_per_s"] or raised:
            self._rejected[lever] = _Rejection(settings, raised[0] if raised else row["error"], row["status"])
            return
        if (gain := row["samples_per_s"] / before["samples_per_s"]) < _WORTH:
            reason = f"It was not clearly faster: {digits.times(gain)}."
            is_hidden = (row["kernel_ms"] or math.inf) < _HIDDEN * (before["kernel_ms"] or 0)
            until = before["samples_per_s"] * (1 if is_hidden else _AGAIN)
            self._rejected[lever] = _Rejection(settings, reason, until=until)
            return
        altering = {name: value for name, value in self._changes(point).items() if name in freedom.ALTERING}
        verdict = yield from verifier.check(point, self._base.changed(altering))
        if verdict.objection:
            self._rejected[lever] = _Rejection(settings, verdict.objection)
        else:
            self._rejected.pop(lever, None)
            self._stages.append(_Stage(point, row, settings, verdict))

    def _prove(self, recipe: Recipe, steps: int) -> Generator[Task, Row, None]:
        """The looks that chose the recipe would flatter it, so none of them counts here."""
        first, best = self._stages[0], self._stages[-1]
        pairs: list[tuple[Row, Row]] = []
        while (number := len(pairs)) < (count := self._pairs_wanted(pairs)):
            rows: dict[str, Row] = {}
            for point in (first.point, best.point)[:: -1 if number % 2 else 1]:
                self._left = 2 * (count - number) - len(rows) - 1
                rows[point.id] = yield from self._run(self._pair_task(point, number))
            pairs.append((rows[first.point.id], rows[best.point.id]))
        settings = self._changes(best.point)
        if failed := next((row for pair in pairs for row in pair if not row["samples_per_s"]), None):
            recipe.rejected.append(
                {"settings": settings, "reason": f"Measured again, a trial failed: {failed['error']}"}
            )
            return
        gain, low, high = _gain(pairs)
        if low < _PROVEN:
            rate = statistics.geometric_mean(plain["samples_per_s"] for plain, _ in pairs)
            recipe.samples_per_s = recipe.samples_per_s_before = rate
            reason = f"Measured again in {count} pairs, its gain may be noise: {digits.times(gain, low, high)}."
            recipe.rejected.append({"settings": settings, "reason": reason})
            return
        recipe.point, recipe.settings, recipe.pairs = best.point.id, settings, count
        recipe.gain, recipe.gain_low, recipe.gain_high = gain, low, high
        _describe(recipe, self._stages, pairs, steps)

    def _pairs_wanted(self, pairs: list[tuple[Row, Row]]) -> int:
        """A small gain gets more, if there is time."""
        if len(pairs) < _PAIRS or not all(row["samples_per_s"] for pair in pairs for row in pair):
            return max(_PAIRS, len(pairs))
        if self._pair_task(self._base, _PAIRS).name in self._rows:
            return _CLOSE_PAIRS
        cost = (_CLOSE_PAIRS - _PAIRS) * (self._cost(self._base) + self._cost(self._stages[-1].point))
        gain, low, _ = _gain(pairs)
        is_close = gain > _WORTH and low < _CLEAR
        return _CLOSE_PAIRS if is_close and self._seconds_left() > cost + _END_SECONDS else _PAIRS

    def _pair_task(self, point: Point, number: int) -> Task:
        best = self._stages[-1].point
        purpose, probe = f"pair {number + 1}, {self._name(point)}", point is best and not number
        return self._timed(point, number, f"pair-{best.id[:6]}-", purpose, probe=probe)


def _gain(pairs: list[tuple[Row, Row]]) -> tuple[float, float, float]:
    return intervals.paired_ratio([tuned["samples_per_s"] / plain["samples_per_s"] for plain, tuned in pairs])


def _lever(settings: Mapping[str, Any]) -> str:
    return label(dict(list(settings.items())[:1]))


def _describe(recipe: Recipe, stages: list[_Stage], pairs: list[tuple[Row, Row]], steps: int) -> None:
    plain, tuned = zip(*pairs, strict=True)
    before, after = (statistics.geometric_mean(row["samples_per_s"] for row in rows) for rows in (plain, tuned))
    recipe.samples_per_s_before, recipe.samples_per_s = before, after
    usual = statistics.fmean(row["startup_s"] for row in plain)
    recipe.startup_added_s = max(0, statistics.fmean(row["startup_s"] for row in tuned) - usual)
    recipe.first_startup_added_s = max(recipe.startup_added_s, *(each.row["startup_s"] - usual for each in stages[1:]))
    saved_s = tuned[0]["global_batch"] * (1 / before - 1 / after)
    recipe.payback_steps = math.ceil(recipe.startup_added_s / saved_s)

    rates = [math.log(stage.row["samples_per_s"]) for stage in stages]
    for stage, rate, earlier in zip(stages[1:], rates[1:], rates, strict=False):
        loss = {"loss_drift": stage.verdict.drift, "seed_spread": stage.verdict.spread, "verified_steps": steps}
        recipe.levers.append({"settings": stage.added, "share": (rate - earlier) / (rates[-1] - rates[0])} | loss)
    allowed = [freedom.ALTERING[name] for name in recipe.settings if name in freedom.ALTERING]
    if any(stage.verdict.reordered for stage in stages):
        allowed.append("order")
    recipe.cautions += [freedom.CAUTIONS[name] for name in allowed]
    if recipe.settings.get("deterministic") is False:
        recipe.cautions.append(
            "Two runs from one seed will no longer give the same bits. To keep that, forbid deterministic."
        )
    verified = stages[-1].verdict.row
    assert verified
    edits = [edit | {"axis": axis} for axis, edit in json.loads(verified["edits"]) if axis in recipe.settings]
    recipe.edits = [edit for at, edit in enumerate(edits) if edit not in edits[:at]]
