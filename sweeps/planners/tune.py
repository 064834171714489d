"""`scalesweep tune`: try what the diagnosis suggests, keep what is faster, then verify the recipe and prove its gain.

The plan is a generator, which yields a task and is sent its row. A stored row is returned at once, so a second run
replays the first as far as each proof, whatever its own budget, and goes on from there.
"""

import contextlib
import copy
import math
import statistics
from collections.abc import Generator, Iterable
from dataclasses import replace

from scalesweep.analysis.diagnosis.flags import SEARCH, has
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.tuning import AS_IT_IS
from scalesweep.analysis.report import digits
from scalesweep.analysis.stats import runs
from scalesweep.sweeps.config import freedom, target
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.planners.ladder import SLOWEST, Candidate, Ladder, Stage, averaged, whole_rate
from scalesweep.sweeps.planners.pairs import MARGIN, PROVEN, Pairs, begun
from scalesweep.sweeps.planners.patched import Patcher
from scalesweep.sweeps.planners.schedule import Row, Task, trial_name
from scalesweep.sweeps.planners.trials import LOOK, OutOfTime, Trials, added_s, stepping_s
from scalesweep.sweeps.planners.verification import Verdict, Verifier
from scalesweep.trainables.vocabulary.axes import label
from scalesweep.trainables.vocabulary.job import ENOUGH
from scalesweep.trainables.vocabulary.recipe import Recipe
from scalesweep.trainables.vocabulary.secrets import redact

_VERSIONS = ("python", "torch", "cuda", "cudnn")
_START_NOISE_SECONDS = 3
_COMPILE_SECONDS = 10  # in less, no compilation ends
_SLOW_TO_BEGIN = (*SLOWEST, "cache", "cache_images", "cuda_graphs")
_TRACED = {"precision", "channels_last", "cudnn_attention", "pad_lengths"}  # compiled code holds what these do
_HUNG, _HUNG_SECONDS = 8, 30  # a look at any other lever is ended after so many usual ones, and not before these


class Tune:
    _ladder: Ladder  # these three, once the script has been measured
    _verifier: Verifier
    _patcher: Patcher

    def __init__(self, trials: Trials, device: str, folder: Folder) -> None:
        self.recipe: Recipe | None = None  # once the plan has ended, if the script ran
        self.patch: bytes | None = None
        self._trials, self._sweep, self._device, self._folder = trials, trials.sweep, device, folder
        self._length = runs.Length(self._sweep.epochs, self._sweep.steps)
        self._left = 0
        self._unproven: dict[str, Stage] = {}  # they looked faster, by their settings' label
        self._proven: list[Stage] = []  # of the recipe so far
        self._judged = {trials.base.id}  # points whose proof has ended
        self._plan = self._tune()
        self._task = next(self._plan, None)

    def next(self) -> Task | None:
        task, self._task = self._task, None
        return task

    def tell(self, task: Task, row: Row) -> None:
        self._left = max(1, self._left - 1)
        try:
            self._task = self._plan.send(row)
        except StopIteration:
            self._left = 0

    def left(self) -> int:
        return self._left

    def _tune(self) -> Generator[Task, Row, None]:
        trials, base = self._trials, self._trials.base
        steps = ENOUGH * (base.settings["gpus"] == 1)  # ranks that are seeded alike may get the same batches
        try:
            first = yield from trials.run(trials.timed(base, 0, "first", AS_IT_IS, probe=True, steps=steps, stays=True))
        except OutOfTime:
            return
        if not first["samples_per_s"]:
            return
        recipe = Recipe(self._device, base.id, pinned=freedom.pinned(base))
        script = self._sweep.target
        recipe.command, recipe.sources = redact(script.text), target.digests(script.sources, script.folder)
        recipe.card, recipe.versions = first["card"], {name: first[name] for name in _VERSIONS if first.get(name)}
        recipe.launch = {name: first.get(name) for name in ("gpus", "nodes", "accelerator", "modes")}
        recipe.launch["avoid_hosts"] = list(self._sweep.avoid_hosts)
        recipe.samples_per_s = recipe.samples_per_s_before = first["samples_per_s"]
        self._ladder, self._verifier = Ladder(self._sweep, self._device, first), Verifier(trials, first, self._folder)
        self._patcher = Patcher(trials, first, self._folder)
        if has(first, "nonfinite_loss"):
            recipe.cautions.append("The script's own loss is not finite, so no change could be verified.")
        else:
            yield from self._find(recipe)
        if recipe.settings and script.command:
            trial_s = Pairs(trials, self._verifier, self._proven).trial_s(best := self._proven[-1])
            recipe.patch = yield from self._patcher.offer(recipe, best.point, trial_s)
            self.patch = self._patcher.diff
        rejected = self._ladder.rejected.values()
        promise(recipe, first, trials.rows.values(), self._length)
        recipe.rejected[:0] = [{"settings": each.settings, "reason": each.reason} for each in rejected]
        self.recipe = recipe

    def _pairs(self, *more: Stage) -> Pairs:
        return Pairs(self._trials, self._verifier, [*self._ladder.stages, *more])

    def _find(self, recipe: Recipe) -> Generator[Task, Row, None]:
        """A proof may leave time for more, since its cost is first judged by a start that filled every cache."""
        for goal in begun(self._trials.stored):
            yield from self._replay(recipe, goal)
        ladder = self._ladder
        ladder.retry_failures()
        try:
            yield from self._explore()
            while ladder.stages[-1].point.id not in self._judged:
                yield from self._prove(recipe)
                yield from self._explore()
        except OutOfTime:
            self._unproven |= {label(each.added): each for each in ladder.stages[1:]}
        untried = ladder.untried()
        for stage in self._unproven.values():
            if not stage.added.items() <= recipe.settings.items():
                reason = f"It looked {digits.times(stage.gain)} as fast, but there was no time to prove that."
                recipe.rejected.append({"settings": dict(stage.added), "reason": reason})
                untried.append(stage.added)
        if untried:
            recipe.untried = list({label(each): dict(each) for each in untried}.values())
            dearest = max(row["trial_s"] or 0 for row in self._trials.rows.values())
            missing = len(untried) * dearest + (not recipe.settings) * self._pairs().least_s()
            recipe.budget_needed_s = 60 * math.ceil(((self._sweep.budget_seconds or 0) + missing) / 60)

    def _replay(self, recipe: Recipe, goal: Row) -> Generator[Task, Row, None]:
        """Reaches a stored proof by stored trials alone, so that its recipe stands. Or else it leaves all as it was."""
        before = copy.deepcopy(self._ladder)
        with self._trials.replaying(goal), contextlib.suppress(OutOfTime):
            yield from self._explore()
            if self._ladder.stages[-1].point.id == goal["point"] and goal["point"] not in self._judged:
                return (yield from self._prove(recipe))
        self._ladder = before

    def _explore(self) -> Generator[Task, Row, None]:
        """A candidate for which there is no time makes way for those that take less."""
        passed: set[str] = set()
        while candidates := [each for each in self._ladder.open() if each.point.id not in passed]:
            self._left = len(candidates) + 7
            if not (yield from self._try(candidates[0])):
                passed.add(candidates[0].point.id)

    def _look_s(self, candidate: Candidate, proofs: float) -> tuple[float, float]:
        """What its look will take at least, and what it may take if so many times the proof are still to fit."""
        trials, best = self._trials, self._ladder.stages[-1]
        pairs = self._pairs(Stage(candidate.point, {**best.row, "switch_s": 0}))
        looks = [row["trial_s"] for row in trials.rows.values() if row.get("switch_s") is not None]
        usual = min(looks, default=stepping_s(best.row)) if trials.is_live(candidate.point) else pairs.trial_s(best)
        most = trials.left_s() - proofs * pairs.least_s()
        compiles = self._compiling_s(candidate) > 0
        if proofs and (self._proven or compiles or candidate.change.settings.keys() & SLOWEST):
            most -= pairs.trial_s(best)  # for the patch
        if not compiles and candidate.change.settings.keys().isdisjoint(_SLOW_TO_BEGIN):
            most = min(most, max(_HUNG_SECONDS, _HUNG * usual) + pairs.trial_s(best))  # it may have to start again
        return usual, most

    def _compiling_s(self, candidate: Candidate) -> float:
        """The least that its look spends on that. One that changes compiled code takes as long as the compiler did."""
        stages, settings = self._ladder.stages, candidate.change.settings
        if "compile" in settings:
            return _COMPILE_SECONDS
        compiled = [added_s(each.row, stages[0].row) for each in stages if each.added.get("compile")]
        return sum(compiled) if settings.keys() & _TRACED else 0

    def _try(self, candidate: Candidate) -> Generator[Task, Row, bool]:
        """Returns whether there was time for it."""
        trials, ladder, point = self._trials, self._ladder, candidate.point
        is_stored = trial_name(point.id, LOOK, 0) in trials.rows
        if candidate.change.refusal and not is_stored:  # a larger budget may have allowed it
            ladder.reject(candidate, candidate.change.refusal, "skipped")
            return True
        has_gain = len(ladder.stages) > 1  # without one, time that is kept for a proof would only be left over
        (usual, most), best = self._look_s(candidate, MARGIN * has_gain), ladder.stages[-1]
        run_s = self._stepping_s(whole_rate(best.row, ladder.stages[0].row))
        useful = 2 * usual + _START_NOISE_SECONDS + run_s if candidate.change.settings.keys() & SLOWEST else math.inf
        how = {"role": SEARCH, "stays": True, "continues": True}
        most = min(most, useful)  # which leaves it as it is if the run's length is NaN
        task = trials.timed(point, 0, LOOK, f"try {trials.name(point)}", probe=True, budget_s=most, **how)
        least = usual + self._compiling_s(candidate)
        row = (yield from trials.run(task)) if is_stored or most > least else None
        if not row or (row["status"] == "timeout" and most < self._sweep.measure.timeout_seconds):
            if is_futile := most == useful:
                ladder.reject(
                    candidate, f"It takes longer to start than all the run's steps, {digits.duration(run_s)}."
                )
            return is_futile
        other = (yield from self._again(best.point, candidate, row)) if ladder.is_close(row) else None
        if other and self._drop_if_aside(other):
            return True
        if other and ladder.is_ahead(row, other):
            row = averaged(row, (yield from self._again(point, candidate, row)))
        if not (stage := ladder.judge(candidate, row, other)):
            return True
        if objection := self._never_pays(stage):
            ladder.reject(candidate, objection)
        elif not self._can_prove(stage):
            self._unproven[label(stage.added)] = stage
            ladder.reopen(candidate)
            return False
        else:
            ladder.keep(stage)
            self._unproven.pop(label(stage.added), None)
        return True

    def _can_prove(self, stage: Stage) -> bool:
        """The first gain is kept in any case. A replay keeps what leads to its proof."""
        stages = self._ladder.stages
        if goal := self._trials.replays:
            return any(goal.get(axis) != stages[-1].row.get(axis) for axis in stage.added)
        return len(stages) == 1 or (1 + MARGIN) / 2 * self._pairs(stage).least_s() <= self._trials.left_s()

    def _again(self, point: Point, candidate: Candidate, look: Row) -> Generator[Task, Row, Row | None]:
        """Either side of a close call, if there is time. Taking turns cancels the host's drift."""
        trials, (usual, most) = self._trials, self._look_s(candidate, MARGIN if len(self._ladder.stages) > 1 else 1)
        tag, purpose = f"again-{candidate.point.id[:6]}-", f"again {trials.name(point)}"
        task = trials.timed(point, 0, tag, purpose, budget_s=most, role=SEARCH, stays=True, continues=True)
        is_due = task.name in trials.rows or most > usual + look["trial_s"]
        return (yield from trials.run(task)) if is_due else None

    def _drop_if_aside(self, row: Row) -> bool:
        """An audit may pass once and fail later."""
        return row["status"] == "skipped" and self._drop_if_named(row["error"] or "")

    def _drop_if_named(self, refusal: str) -> bool:
        """Returns whether it is of a lever that is kept, and not yet proven."""
        if (at := self._ladder.named_in(refusal)) and at >= len(self._proven):
            self._ladder.drop(at, refusal)
            return True
        return False

    def _never_pays(self, stage: Stage) -> str | None:
        first, kept = self._ladder.stages[0].row, self._ladder.stages[-1]
        seconds = added_s(stage.row, first) - (added_s(kept.row, first) if stage.is_cold else 0)
        rate = whole_rate(stage.row, first)
        late = self._too_late(seconds, rate / stage.gain, rate)
        return late if seconds > _START_NOISE_SECONDS else None

    def _stepping_s(self, rate: float) -> float:
        """Of the whole run."""
        first = self._ladder.stages[0].row
        return float(self._length.steps_of(first) * first["global_batch"] / rate)

    def _too_late(self, added_s: float, rate_before: float, rate: float) -> str | None:
        """Says so if the run ends before a longer start is paid back."""
        saved_s = self._stepping_s(rate_before) - self._stepping_s(rate)
        if added_s > saved_s > 0:
            added, saved = map(digits.duration, (added_s, saved_s))
            return f"It adds {added} to the start, and saves {saved} in the whole run."
        return None

    def _prove(self, recipe: Recipe) -> Generator[Task, Row, None]:
        """A lever may be thrown out instead, so that others are tried."""
        stages, pairs = self._ladder.stages, self._pairs()
        self._left = 7
        settings = self._trials.changes(stages[-1].point)
        files = self._patcher.with_line(replace(recipe, settings=settings))
        for patched in [files, {}] if files and pairs.must_patch(files) else [{}]:  # a fault may be the patch's
            failure = yield from pairs.first(patched)
            verdict = Verdict(failure) if failure else (yield from self._verifier.check(stages[-1].point))
            if not verdict.objection or self._ladder.named_in(verdict.objection):
                break
        if verdict.objection:
            return (yield from self._blame(verdict.objection))
        yield from pairs.rest()
        if any(map(self._drop_if_aside, pairs.rows[-1])):
            return None
        self._judged.add(stages[-1].point.id)
        if reason := self._doubt(recipe, pairs):
            added = {axis: value for axis, value in settings.items() if recipe.settings.get(axis) != value}
            recipe.rejected.append({"settings": added, "reason": reason})
            if not (recipe.settings or pairs.failure()):
                recipe.samples_per_s = recipe.samples_per_s_before = pairs.rates()[0]
            return None
        recipe.settings, recipe.dataset, self._proven = settings, self._verifier.dataset, list(stages)
        self._patcher.has_run = bool(patched)
        recipe.rejected.clear()  # what an earlier proof left in doubt is part of this
        pairs.describe(recipe)
        _describe(recipe, stages, verdict, self._verifier.steps)

    def _doubt(self, recipe: Recipe, pairs: Pairs) -> str | None:
        """Why the pairs do not better the recipe so far."""
        if failure := pairs.failure():
            return f"Measured again, a trial failed: {failure}"
        (gain, low, high), first = pairs.gain(), self._ladder.stages[0].row
        measured, whole = f"Measured again in {len(pairs.rows)} pairs", whole_rate(first, first)
        if low < PROVEN:
            return f"{measured}, its gain may be noise: {digits.times(gain, low, high)}."
        if gain < recipe.gain:
            return f"{measured}, the recipe gained only {digits.times(gain)} with it."
        return self._too_late(pairs.added_s() - (recipe.startup_added_s or 0), recipe.gain * whole, gain * whole)

    def _blame(self, objection: str) -> Generator[Task, Row, None]:
        """The first lever that fails with those before it goes, and all after it are open again."""
        if self._drop_if_named(objection):
            return None
        stages, begin = self._ladder.stages, len(self._proven) or 1
        for at, stage in enumerate(stages[begin:-1], begin):
            if own := (yield from self._verifier.check(stage.point)).objection:
                return self._ladder.drop(at, own)
        return self._ladder.drop(len(stages) - 1, objection)


def promise(recipe: Recipe, first: Row, rows: Iterable[Row], length: runs.Length) -> None:
    """The epoch and the run, before and after."""
    before = 1 / whole_rate({**first, "samples_per_s": recipe.samples_per_s_before}, first)  # seconds a sample
    if first["epoch_samples"]:
        recipe.epoch_s_before, recipe.epoch_s = (first["epoch_samples"] * before / by for by in (1, recipe.gain))
    if math.isfinite(steps := float(length.steps_of(first))):
        seconds, start_s = steps * first["samples_per_s"] / first["steps_per_s"] * before, _start_s(first, rows)
        added_s, cold_s = recipe.startup_added_s or 0, recipe.first_startup_added_s or 0
        added_s = cold_s if cold_s > added_s + _START_NOISE_SECONDS else added_s
        recipe.run_s_before, recipe.run_s = start_s + seconds, start_s + added_s + seconds / recipe.gain


def _start_s(first: Row, rows: Iterable[Row]) -> float:
    """The first start also read its files from a cold disk. But it alone held the script's own compilation whole."""
    plain = [row for row in rows if row["point"] == first["point"] and row["trial"] != first["trial"]]
    later = [float(runs.start_s(row)) for row in plain if row.get("startup_s") is not None]
    return statistics.median(later) if later and not first["compile"] else float(runs.start_s(first))


def _describe(recipe: Recipe, stages: list[Stage], verdict: Verdict, steps: int) -> None:
    loss = {"loss_drift": verdict.drift, "seed_spread": verdict.spread, "verified_steps": steps}
    loss |= {name: (verdict.row or {}).get(name) for name in ("audits", "step_error")}
    whole = sum(math.log(stage.gain) for stage in stages[1:])
    recipe.levers = [{"settings": each.added, "share": math.log(each.gain) / whole} | loss for each in stages[1:]]
    allowed = [freedom.ALTERING[name] for name in recipe.settings if name in freedom.ALTERING]
    if verdict.reordered:
        allowed.append("order")
    recipe.cautions = [freedom.CAUTIONS[name] for name in allowed]
    if recipe.settings.get("deterministic") is False:
        recipe.cautions.append(
            "Two runs from one seed will no longer give the same bits. To keep that, forbid deterministic."
        )
