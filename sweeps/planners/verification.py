"""Whether a candidate learns as the script does: the same batches, and a loss within the script's own spread.

Single steps are compared inside the verifying trial, which is skipped if one differs: see `trainables/proof`.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from scalesweep.analysis.diagnosis.flags import VERIFY, has
from scalesweep.analysis.record import tuning
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.stats import curves
from scalesweep.sweeps.config import freedom
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.planners.schedule import Row, Task
from scalesweep.sweeps.planners.trials import Trials
from scalesweep.trainables.vocabulary.axes import FEED_AXES
from scalesweep.trainables.vocabulary.job import enough_steps

_SEEDS = 3


@dataclass(frozen=True)
class Verdict:
    objection: str | None
    row: Row | None = None
    drift: float | None = None
    spread: float | None = None
    reordered: bool = False


class Verifier:
    def __init__(self, trials: Trials, first: Row, folder: Folder) -> None:
        """`first` is the script's timed trial, which shows how many steps it has, and how long they take."""
        self._trials, self._folder = trials, folder
        self.dataset: str | None = None  # the script's class of it, once it has been seen
        seen = max(
            int((first["epoch_samples"] or 0) / first["global_batch"]), first["warmup_steps"] + first["window_steps"]
        )
        self._is_begun = len(self._curve(first["trial"]))  # the first trial has recorded a curve too
        self.steps = self._is_begun or min(enough_steps(first["step_ms"] / 1000), seen)

    def wanted(self, point: Point) -> dict[str, Any]:
        """What a timed trial of it should record first."""
        if point.settings["gpus"] > 1:  # ranks that are seeded alike may get the same batches, which count once
            return {}
        return {"steps": self.steps, "seed": int(point is self._trials.base and bool(self._is_begun))}

    def _curve(self, trial: str) -> list[float]:
        losses = tuning.losses(self._folder)
        return list(losses.loc[losses["trial"] == trial, "loss"])

    def _record(self, point: Point, seed: int) -> Generator[Task, Row, tuple[Row, list[float]]]:
        """From the latest timed trial, if one has it."""
        trials, name, losses = self._trials, self._trials.name(point), tuning.losses(self._folder)
        own = losses[(losses["point"] == point.id) & (losses["seed"] == seed)]
        for trial, curve in reversed(list(own.groupby("trial", sort=False)["loss"])):
            if trial in trials.rows and len(curve) == self.steps:
                return trials.rows[trial], list(curve)
        purpose, tag = f"verify {name}, seed {seed}", f"verify{self.steps}-"
        task = Task(point, seed, role=VERIFY, tag=tag, purpose=purpose, steps=self.steps, seed=seed, changes=name)
        row = yield from trials.run(task)
        return row, self._curve(task.name) if has(row, VERIFY) else []

    def check(self, point: Point) -> Generator[Task, Row, Verdict]:
        """A change that the user has allowed to alter the training is its own reference."""
        altering = {name: value for name, value in self._trials.changes(point).items() if name in freedom.ALTERING}
        reference = self._trials.base.changed(altering)
        row, curve = yield from self._record(point, 0)
        if not curve:
            is_refusal = row["status"] == "skipped"  # by a guard or an audit
            return Verdict(row["error"] if is_refusal else f"Its loss could not be recorded: {row['error']}")
        if broken := [step for step, loss in enumerate(curve) if not math.isfinite(loss)]:
            return Verdict(f"The loss is {curve[broken[0]]} at step {broken[0]}.")
        if point.id == reference.id:
            return Verdict(None, row)
        seeds: list[list[float]] = []
        reordered = False
        for seed in range(_SEEDS):  # a further seed can only widen the spread, so it runs only if that is needed
            own_row, own = yield from self._record(reference, seed)
            if not own or not all(map(math.isfinite, own)):
                return Verdict(f"The script as it is gave no finite loss to compare with, from seed {seed}.")
            seeds.append(own)
            if seed == 0 and any(point.settings[axis] != reference.settings[axis] for axis in FEED_AXES):
                self.dataset, reordered = own_row["dataset"], row["batches_checksum"] != own_row["batches_checksum"]
                if objection := feeds_otherwise(row, own_row, "order" in self._trials.sweep.allow):
                    return Verdict(objection)
            drift, spread = curves.drift(curve, seeds[0]), curves.spread(seeds)
            if drift <= spread and seed:
                return Verdict(None, row, drift, spread, reordered)
        return Verdict(
            f"Over {self.steps} steps its loss is {drift:.3g} from the script's own, on average. "
            f"The script's seeds are at most {spread:.3g} apart."
        )


def feeds_otherwise(row: Row, own: Row, may_reorder: bool) -> str | None:
    reordered = row["batches_checksum"] != own["batches_checksum"]
    if reordered and (extra := row["repeated_samples"] - own["repeated_samples"]) > 0:
        return f"Workers would repeat samples: {extra} came again in the first steps. Give each its own part."
    if has(row, "workers_share_seed") and row["workers"] > own["workers"]:
        return "Workers would repeat each other's random numbers. Give each its own seed in `worker_init_fn`."
    if reordered and not may_reorder:
        return (
            "From the same seed its batches differ from the script's. Workers may reorder a stream, or each repeat "
            "the numbers of a generator that the dataset holds. If the order is all, pass --allow order."
        )
    return None
