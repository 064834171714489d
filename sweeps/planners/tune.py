"""`scalesweep tune`: try what the diagnosis suggests, keep what is faster and learns the same, then prove the gain.

The plan is a generator, which yields a task and is sent its row. A stored row is returned at once, so a second run
replays the first and goes on where that stopped.
"""

import math
import statistics
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any

from scalesweep.analysis.diagnosis.flags import SEARCH, VERIFY, has
from scalesweep.analysis.record import profiles
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.tuning import AS_IT_IS
from scalesweep.analysis.report import digits
from scalesweep.analysis.stats import intervals, runs
from scalesweep.sweeps.config import freedom, target
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.config.spec import Sweep
from scalesweep.sweeps.patching import patch
from scalesweep.sweeps.planners.ladder import WORTH, Candidate, Ladder, Stage, whole_rate
from scalesweep.sweeps.planners.schedule import Row, Task
from scalesweep.sweeps.planners.verification import Verifier
from scalesweep.trainables.vocabulary.axes import AXES, label
from scalesweep.trainables.vocabulary.recipe import Recipe
from scalesweep.trainables.vocabulary.secrets import redact

_PROVEN = 1.02  # the least gain of the recipe, at the low end
_PAIRS, _CLOSE_PAIRS, _CLEAR = 3, 5, 1.1
_PAUSES = ("validation_s", "checkpoint_s")
_VERSIONS = ("python", "torch", "cuda", "cudnn")
_START_NOISE_SECONDS = 3
_END_SECONDS = 10  # for MLflow and the report


class Tune:
    _ladder: Ladder  # these two, once the script has been measured
    _verifier: Verifier

    def __init__(
        self, sweep: Sweep, device: str, folder: Folder, done: Mapping[str, Row], seconds_left: Callable[[], float]
    ) -> None:
        self.recipe: Recipe | None = None  # once the plan has ended, if the script ran
        self.patch: bytes | None = None
        self._sweep, self._device, self._folder, self._seconds_left = sweep, device, folder, seconds_left
        self._base, self._rows = sweep.points[0], dict(done)
        self._left, self._length = 0, runs.Length(sweep.epochs, sweep.steps)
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
        script = self._sweep.target
        recipe.command, recipe.sources = redact(script.text), target.digests(script.sources, script.folder)
        recipe.card, recipe.versions = first["card"], {name: first[name] for name in _VERSIONS if first.get(name)}
        recipe.launch = {name: first.get(name) for name in ("gpus", "nodes", "accelerator", "modes")}
        recipe.launch["avoid_hosts"] = list(self._sweep.avoid_hosts)
        recipe.samples_per_s = recipe.samples_per_s_before = first["samples_per_s"]
        self._ladder = Ladder(self._sweep, self._device, first)
        self._verifier = Verifier(first, self._folder, "order" in self._sweep.allow, self._run, self._name)
        if has(first, "nonfinite_loss"):
            recipe.cautions.append("The script's own loss is not finite, so no change could be verified.")
        else:
            yield from self._explore(recipe)
        if len(self._ladder.stages) > 1:
            recipe.dataset = self._verifier.dataset
            yield from self._prove(recipe)
        if recipe.settings and script.command:
            recipe.patch = yield from self._patch(recipe, first)
        rejected = self._ladder.rejected.values()
        _time(recipe, first, self._length)
        recipe.rejected[:0] = [{"settings": each.settings, "reason": each.reason} for each in rejected]
        self.recipe = recipe

    def _cost(self, stage: Stage) -> float:
        """Seconds for a trial of a pair. A look overstates them, with its probes and its cold caches."""
        look, rows = stage.row, self._rows.values()
        more_steps = look["warmup_steps"] + look["window_steps"] - self._verifier.steps
        more_s = more_steps * look["step_ms"] / 1000 + sum(look.get(name) or 0 for name in _PAUSES)
        own = [row for row in rows if row["point"] == stage.point.id and (row["samples_per_s"] or has(row, VERIFY))]
        return float(min(row["trial_s"] + more_s * has(row, VERIFY) for row in own))

    def _spare_seconds(self, best: Stage) -> float:
        """What the final pairs would leave."""
        return self._seconds_left() - _PAIRS * (self._cost(self._ladder.stages[0]) + self._cost(best)) - _END_SECONDS

    def _look_seconds(self) -> float:
        """What a look may take, if its verification, the final pairs and the patch's trial are still to fit."""
        plain, best = self._ladder.stages[0], self._ladder.stages[-1]
        recorded = sum(row["point"] == self._base.id and has(row, VERIFY) for row in self._rows.values())
        more = 1 + (best is not plain)  # a first lever matters more than its patch
        return self._spare_seconds(best) - more * self._cost(best) - max(0, 2 - recorded) * self._cost(plain)

    def _explore(self, recipe: Recipe) -> Generator[Task, Row, None]:
        ladder = self._ladder
        if ladder.open() and self._cost(ladder.stages[0]) < self._seconds_left() - _END_SECONDS:
            yield from self._verifier.prepare(self._base)  # which also shows what a warm trial costs
        while candidates := ladder.open():
            self._left = len(candidates) + 2 * _PAIRS
            if not (yield from self._try(candidates[0])):
                recipe.untried = list({label(one.change.settings): one.change.settings for one in candidates}.values())
                dearest = max(row["trial_s"] or 0 for row in self._rows.values())
                missing = (2 * len(candidates) + _PAIRS) * dearest - min(0, self._look_seconds())
                recipe.budget_needed_s = 60 * math.ceil(((self._sweep.budget_seconds or 0) + missing) / 60)
                return

    def _try(self, candidate: Candidate) -> Generator[Task, Row, bool]:
        """Returns whether there was time for it."""
        ladder, point, seconds = self._ladder, candidate.point, self._look_seconds()
        if candidate.change.refusal:
            ladder.reject(candidate, candidate.change.refusal, "skipped")
            return True
        task = self._timed(point, 0, "try", f"try {self._name(point)}", role=SEARCH, probe=True, budget_s=seconds)
        if task.name not in self._rows and seconds <= self._cost(ladder.stages[-1]):
            return False
        row = yield from self._run(task)
        if row["status"] == "timeout" and seconds < self._sweep.measure.timeout_seconds:
            return False
        if not (stage := ladder.judge(candidate, row)):
            return True
        altering = {name: value for name, value in self._changes(point).items() if name in freedom.ALTERING}
        verdict = yield from self._verifier.check(point, self._base.changed(altering))
        if objection := verdict.objection or self._never_pays(stage):
            ladder.reject(candidate, objection)
        elif self._spare_seconds(stage) < -_END_SECONDS:  # it is so slow to start that its own pairs do not fit
            return False
        else:
            ladder.keep(replace(stage, verdict=verdict))
        return True

    def _never_pays(self, stage: Stage) -> str | None:
        first, kept = self._ladder.stages[0].row, self._ladder.stages[-1].row
        added_s = stage.row["startup_s"] - kept["startup_s"]
        late = self._too_late(added_s, whole_rate(kept, first), whole_rate(stage.row, first))
        return late if added_s > _START_NOISE_SECONDS else None

    def _too_late(self, added_s: float, rate_before: float, rate: float) -> str | None:
        """Says so if the run ends before a longer start is paid back."""
        first = self._ladder.stages[0].row
        saved_s = float(self._length.steps_of(first)) * first["global_batch"] * (1 / rate_before - 1 / rate)
        if added_s > saved_s > 0:
            added, saved = map(digits.duration, (added_s, saved_s))
            return f"It adds {added} to the start, and saves {saved} in the whole run."
        return None

    def _prove(self, recipe: Recipe) -> Generator[Task, Row, None]:
        """The looks that chose the recipe would flatter it, so none of them counts here."""
        first, best = self._ladder.stages[0], self._ladder.stages[-1]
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
        gain, low, high = self._gain(pairs)
        added_s = statistics.fmean(tuned["startup_s"] - plain["startup_s"] for plain, tuned in pairs)
        whole = whole_rate(first.row, first.row)
        noise = f"Measured again in {count} pairs, its gain may be noise: {digits.times(gain, low, high)}."
        if reason := noise if low < _PROVEN else self._too_late(added_s, whole, gain * whole):
            rate = statistics.geometric_mean(plain["samples_per_s"] for plain, _ in pairs)
            recipe.samples_per_s = recipe.samples_per_s_before = rate
            recipe.rejected.append({"settings": settings, "reason": reason})
            return
        recipe.point, recipe.settings, recipe.pairs = best.point.id, settings, count
        recipe.gain, recipe.gain_low, recipe.gain_high = gain, low, high
        _describe(recipe, self._ladder.stages, pairs, self._verifier.steps)

    def _patch(self, recipe: Recipe, first: Row) -> Generator[Task, Row, dict[str, Any]]:
        """It is offered only if the patched script runs with the whole recipe. Returns what the recipe says of it."""
        best, refusal = self._ladder.stages[-1], "The training was not seen to be a Python script in this folder."
        has_trace = self._folder.has(profiles.trace_name(first["trial"]))
        sites = profiles.read_trace(self._folder, first["trial"]).get("sites", {}) if has_trace else {}
        for plainly in (True, False):
            if not (made := patch.of(recipe, self._sweep.target, sites, plainly)):
                break
            if not (diff := made.diff()):
                return {"refusal": "It would show a secret that stands beside the lines that it changes."}
            tag = "patch" if made.plain else "patch-line"
            task = self._timed(best.point, 0, tag, "the patched script", role=SEARCH, patched=made.files)
            if task.name not in self._rows and self._seconds_left() < self._cost(best) + _END_SECONDS / 2:
                return {"refusal": "There was no time to try it. The same command goes on from here."}
            row = yield from self._run(task)
            lacking = {axis: value for axis, value in recipe.settings.items() if row[axis] != value}
            if row["samples_per_s"] and not lacking:
                self.patch = diff
                return {"files": list(made.files), "plain": list(made.plain)}
            refusal = f"The patched script failed: {row['error']}" if row["error"] else ""
            refusal = refusal or f"The patched script ran without {label(lacking)}."
            if not made.plain:
                break
        return {"refusal": refusal}

    def _pairs_wanted(self, pairs: list[tuple[Row, Row]]) -> int:
        """A small gain gets more, if there is time."""
        if len(pairs) < _PAIRS or not all(row["samples_per_s"] for pair in pairs for row in pair):
            return max(_PAIRS, len(pairs))
        if self._pair_task(self._base, _PAIRS).name in self._rows:
            return _CLOSE_PAIRS
        cost = (_CLOSE_PAIRS - _PAIRS) * (self._cost(self._ladder.stages[0]) + self._cost(self._ladder.stages[-1]))
        gain, low, _ = self._gain(pairs)
        is_close = gain > WORTH and low < _CLEAR
        return _CLOSE_PAIRS if is_close and self._seconds_left() > cost + _END_SECONDS else _PAIRS

    def _pair_task(self, point: Point, number: int) -> Task:
        best = self._ladder.stages[-1].point
        purpose, probe = f"pair {number + 1}, {self._name(point)}", point is best and not number
        return self._timed(point, number, f"pair-{best.id[:6]}-", purpose, probe=probe)

    def _gain(self, pairs: list[tuple[Row, Row]]) -> tuple[float, float, float]:
        """Of an epoch. A trial that was not probed may not have seen its end."""
        first, probed = self._ladder.stages[0].row, pairs[0][1]
        pauses = [{name: each.get(name) for name in runs.PAUSES} for each in (first, probed)]
        ratios = [
            whole_rate({**tuned, **pauses[1]}, first) / whole_rate({**plain, **pauses[0]}, first)
            for plain, tuned in pairs
        ]
        return intervals.paired_ratio(ratios)


def _time(recipe: Recipe, first: Row, length: runs.Length) -> None:
    """The epoch and the run, before and after."""
    before = 1 / whole_rate({**first, "samples_per_s": recipe.samples_per_s_before}, first)  # seconds a sample
    if first["epoch_samples"]:
        recipe.epoch_s_before, recipe.epoch_s = (first["epoch_samples"] * before / by for by in (1, recipe.gain))
    if math.isfinite(steps := float(length.steps_of(first))):
        seconds, start_s = steps * first["samples_per_s"] / first["steps_per_s"] * before, float(runs.start_s(first))
        added_s, cold_s = recipe.startup_added_s or 0, recipe.first_startup_added_s or 0
        added_s = cold_s if cold_s > added_s + _START_NOISE_SECONDS else added_s
        recipe.run_s_before, recipe.run_s = start_s + seconds, start_s + added_s + seconds / recipe.gain


def _describe(recipe: Recipe, stages: list[Stage], pairs: list[tuple[Row, Row]], steps: int) -> None:
    plain, tuned = zip(*pairs, strict=True)
    before, after = (statistics.geometric_mean(row["samples_per_s"] for row in rows) for rows in (plain, tuned))
    recipe.samples_per_s_before, recipe.samples_per_s = before, after
    recipe.step_gain = after / before
    usual = statistics.fmean(row["startup_s"] for row in plain)
    recipe.startup_added_s = max(0, statistics.fmean(row["startup_s"] for row in tuned) - usual)
    recipe.first_startup_added_s = max(recipe.startup_added_s, *(each.row["startup_s"] - usual for each in stages[1:]))
    whole = whole_rate({**stages[0].row, "samples_per_s": before}, stages[0].row)
    saved_s = tuned[0]["global_batch"] / whole * (1 - 1 / recipe.gain)
    recipe.payback_steps = math.ceil(recipe.startup_added_s / saved_s)

    rates = [math.log(whole_rate(stage.row, stages[0].row)) for stage in stages]
    for stage, rate, earlier in zip(stages[1:], rates[1:], rates, strict=False):
        loss: dict[str, Any] = {"loss_drift": stage.verdict.drift, "seed_spread": stage.verdict.spread}
        loss["verified_steps"] = steps
        loss |= {name: (stage.verdict.row or {}).get(name) for name in ("audits", "step_error")}
        recipe.levers.append({"settings": stage.added, "share": (rate - earlier) / (rates[-1] - rates[0])} | loss)
    allowed = [freedom.ALTERING[name] for name in recipe.settings if name in freedom.ALTERING]
    if any(stage.verdict.reordered for stage in stages):
        allowed.append("order")
    recipe.cautions += [freedom.CAUTIONS[name] for name in allowed]
    if recipe.settings.get("deterministic") is False:
        recipe.cautions.append(
            "Two runs from one seed will no longer give the same bits. To keep that, forbid deterministic."
        )
