"""Proves a recipe's gain in fresh pairs of trials. The looks that chose it would flatter it, so none of them counts.

The first pair starts the script anew, and records the losses that verify the recipe. So do the others, unless the
script is slow to start: they then take turns in one process. Where time is short, the recipe's first trial is of the
patched script, which saves the patch a start.
"""

import math
import statistics
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from scalesweep.analysis.stats import intervals, runs
from scalesweep.sweeps.planners.ladder import WORTH, Stage, whole_rate
from scalesweep.sweeps.planners.schedule import Row, Task, trial_name
from scalesweep.sweeps.planners.trials import OutOfTime, Trials, added_s, stepping_s
from scalesweep.sweeps.planners.verification import Verifier
from scalesweep.trainables.vocabulary.recipe import Recipe

MARGIN = 1.3  # on the time for the proof, once there is a lever to lose
PROVEN = 1.02  # the least gain of a recipe, at the low end
_PAIRS, _MOST_PAIRS, _CLEAR = 3, 9, 1.1
_SMALL, _FOR_FURTHER = 1.5, 0.4  # a gain that three pairs may leave in doubt; of the budget, that more may take
_PAUSES_MATTER = 0.1  # of the recipe's step
_WARM = 1 / 3  # of a compilation's time, that it takes again
_FOR_STARTS = 0.25  # of the budget, that the second and third pair may take
_STARTED, _LIVE, _PATCHED = "pair", "live", "patched"  # how a trial's tag begins


def begun(rows: Mapping[str, Row]) -> list[Row]:
    """The first trial of each stored proof, the earliest first. One in which a trial failed has to be run again."""
    faulty = [name for name, row in rows.items() if row["status"] not in ("ok", "timeout")]
    found = [
        row
        for name, row in rows.items()
        if row["status"] == "ok"
        and name in (trial_name(row["point"], _tag(kind, row["point"]), 0) for kind in (_STARTED, _PATCHED))
        and not any(_tag(kind, row["point"]) in each for kind in (_STARTED, _LIVE) for each in faulty)
    ]
    return sorted(found, key=lambda row: row["started_at_s"])


def _tag(kind: str, recipe: str) -> str:
    return f"{kind}-{recipe[:6]}-"


class Pairs:
    def __init__(self, trials: Trials, verifier: Verifier, stages: Sequence[Stage]) -> None:
        self.rows: list[tuple[Row, Row]] = []  # the script's, and the recipe's
        self._trials, self._verifier, self._stages = trials, verifier, list(stages)
        self._plain, self._best = stages[0], stages[-1]
        self._can_switch = trials.is_live(self._best.point, trials.base)

    def trial_s(self, stage: Stage) -> float:
        """Of one that starts the script."""
        own = [row["trial_s"] for pair in self.rows[1:] for row in pair if row["point"] == stage.point.id]
        start_s = self._trials.start_s() + self._switch_s() * (stage is not self._plain)
        return float(max(own) if own else start_s + 1.2 * stepping_s(stage.row if stage.is_cold else self._plain.row))

    def _switch_s(self, has_compiled: bool = False) -> float:
        """A compilation is quicker the second time, and each look has held an audit that a start holds once.

        A look also fills the disk's caches, as for cuDNN's search. So a later start with the same levers says more.
        """
        started_s, later = 0.0, list[float]()
        for stage in self._stages[1:]:
            compiles = stage.added.get("compile")
            if has_compiled and compiles:
                continue
            later.append(added_s(stage.row, self._plain.row) * (_WARM if compiles else 1))
            own_s = self._trials.start_s(stage.point)
            if own_s and not stage.is_cold and not (has_compiled and stage.point.settings["compile"]):
                started_s, later = own_s - self._trials.start_s(), []
        return started_s + max(later, default=0) + sum(sorted(later)[:-1]) / 2

    def _later_s(self, live: bool) -> float:
        """For two more pairs."""
        if live:
            return self._switch_s(not self._must_probe()) + 1.2 * (
                stepping_s(self._plain.row) + stepping_s(self._best.row)
            )
        return (_PAIRS - 1) * (self.trial_s(self._plain) + self.trial_s(self._best))

    def least_s(self) -> float:
        """For the whole proof."""
        verified_s = self._verifier.steps * (self._plain.row["step_ms"] + self._best.row["step_ms"]) / 1000
        first_s = self.trial_s(self._plain) + self.trial_s(self._best) + verified_s
        if not self._verifier.wanted(self._best.point):  # the recipe's curve and two of the script's take a start each
            first_s += 3 * self._trials.start_s() + self._switch_s() + verified_s
        return float(first_s + self._later_s(self._can_switch) + self._must_probe() * self._probing_s())

    def _must_probe(self) -> bool:
        """Only a probe is sure to meet the recipe's validation and checkpoints. Else it waits for time to spare."""
        return bool(runs.pauses_ms(self._plain.row) > _PAUSES_MATTER * self._best.row["step_ms"])

    def _probing_s(self) -> float:
        first = self._plain.row
        return max(0.0, float(first["trial_s"] - runs.trial_start_s(first) - 1.2 * stepping_s(first)))

    def _task(self, stage: Stage, number: int, live: bool = False, **more: Any) -> Task:
        kind = _PATCHED if more.get("patched") else _LIVE if live else _STARTED
        tag = _tag(kind, self._best.point.id)
        purpose = f"pair {number + 1}, {self._trials.name(stage.point)}{', patched' * (kind == _PATCHED)}"
        return self._trials.timed(stage.point, number, tag, purpose, continues=live, **{"stays": live} | more)

    def _spare_s(self) -> float:
        """Beside the proof and the patch."""
        return self._trials.left_s() - MARGIN * self.least_s() - self.trial_s(self._best)

    def _probes(self) -> bool:
        return self._must_probe() or self._spare_s() > self._probing_s() + self._switch_s() - self._switch_s(True)

    def must_patch(self, files: Mapping[str, bytes]) -> bool:
        """A probe of the patched script finds no lines, so one is patched only if the patch has no other time."""
        if self._task(self._best, 0).name in self._trials.rows:
            return False
        is_stored = self._task(self._best, 0, patched=files).name in self._trials.rows
        is_small = math.prod(stage.gain for stage in self._stages) < _SMALL
        further_s = is_small * _FOR_FURTHER * (self._trials.sweep.budget_seconds or 0)
        return is_stored or self._spare_s() < further_s or not self._probes()

    def first(self, patched: Mapping[str, bytes]) -> Generator[Task, Row, str | None]:
        """Returns why the recipe cannot be had, if its trial shows that."""
        run, verifier, probe = self._trials.run, self._verifier, self._probes()
        # The second stays for the other pairs. What it has compiled it keeps, but a probe's profiler slows it for good.
        hosts = bool(self._best.point.settings["compile"]) and not probe
        of_plain = self._task(self._plain, 0, stays=not hosts, **verifier.wanted(self._plain.point))
        if hosts:
            yield from run(of_plain)
        how = {"probe": probe, "stays": hosts, "patched": patched, **verifier.wanted(self._best.point)}
        tuned = yield from run(self._task(self._best, 0, **how))
        if not tuned["samples_per_s"]:
            return str(tuned["error"])
        self.rows = [((yield from run(of_plain)), tuned)]
        return None

    def rest(self) -> Generator[Task, Row, None]:
        trials = self._trials
        beside_patch_s = trials.left_s() / MARGIN - self.trial_s(self._best)
        room_s = min(beside_patch_s, _FOR_STARTS * (trials.sweep.budget_seconds or 0))
        stored = [live for live in (False, True) if self._task(self._plain, 1, live).name in trials.rows]
        live = stored[0] if stored else self._can_switch and self._later_s(False) > room_s
        least_s = trials.window_s(continues=True)  # in less time, any trial could only be stopped
        while (number := len(self.rows)) < self._wanted(live) and not self.failure():
            rows = {}
            try:
                for stage in (self._plain, self._best)[:: 1 if number % 2 else -1]:
                    rows[stage.point.id] = yield from trials.run(self._task(stage, number, live), least_s)
            except OutOfTime:
                if number < 2:
                    raise
                return
            self.rows.append((rows[self._plain.point.id], rows[self._best.point.id]))

    def failure(self) -> str | None:
        return next((row["error"] for pair in self.rows for row in pair if not row["samples_per_s"]), None)

    def _wanted(self, live: bool) -> int:
        """A small gain gets two more at a time, while there is time and it is still in doubt."""
        count = len(self.rows)
        if count < _PAIRS or self.failure():
            return _PAIRS
        if count % 2 == 0 or self._task(self._plain, count, live).name in self._trials.rows:
            return count + 1
        gain, low, _ = self.gain()
        is_in_doubt = gain > WORTH and low < (_CLEAR if count == _PAIRS else PROVEN)
        return count + (is_in_doubt and count < _MOST_PAIRS and self._trials.left_s() > self._later_s(live))

    def gain(self) -> tuple[float, float, float]:
        """Of an epoch. A trial that was not probed may not have seen its end."""
        first = self._plain.row
        before = {name: first.get(name) for name in runs.PAUSES}
        after = {name: self.rows[0][1].get(name) or self._best.row.get(name) for name in runs.PAUSES}
        ratios = [
            whole_rate({**tuned, **after}, first) / whole_rate({**plain, **before}, first) for plain, tuned in self.rows
        ]
        return intervals.paired_ratio(ratios)

    def rates(self) -> tuple[float, float]:
        plain, tuned = (statistics.geometric_mean(pair[at]["samples_per_s"] for pair in self.rows) for at in range(2))
        return plain, tuned

    def added_s(self) -> float:
        """To the start. A lever may import more than the script does."""
        started = [pair for pair in self.rows if None not in (pair[0]["startup_s"], pair[1]["startup_s"])]
        return max(0.0, statistics.fmean(runs.preparing_s(tuned) - runs.preparing_s(plain) for plain, tuned in started))

    def describe(self, recipe: Recipe) -> None:
        first, (before, after) = self._plain.row, self.rates()
        recipe.point, recipe.pairs = self._best.point.id, len(self.rows)
        recipe.gain, recipe.gain_low, recipe.gain_high = self.gain()
        recipe.samples_per_s_before, recipe.samples_per_s, recipe.step_gain = before, after, after / before
        recipe.startup_added_s = self.added_s()
        looks = [added_s(each.row, first) for each in self._stages[1:]]
        compiling_s = sum(added_s(each.row, first) for each in self._stages if each.added.get("compile"))
        recipe.first_startup_added_s = max(recipe.startup_added_s + (1 - _WARM) * compiling_s, *looks)
        whole = whole_rate({**first, "samples_per_s": before}, first)
        saved_s = self.rows[0][1]["global_batch"] / whole * (1 - 1 / recipe.gain)
        recipe.payback_steps = math.ceil(recipe.startup_added_s / saved_s)
