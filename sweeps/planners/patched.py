"""The patch that `tune` offers: only one with which the script has run, with the whole recipe in effect."""

from collections.abc import Generator, Mapping
from typing import Any

from scalesweep.analysis.diagnosis.flags import SEARCH
from scalesweep.analysis.record import profiles
from scalesweep.analysis.record.folder import Folder
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.patching import patch
from scalesweep.sweeps.planners.schedule import Row, Task
from scalesweep.sweeps.planners.trials import OutOfTime, Trials
from scalesweep.trainables.vocabulary.recipe import Recipe


class Patcher:
    def __init__(self, trials: Trials, first: Row, folder: Folder) -> None:
        self.diff: bytes | None = None
        self.has_run = False  # the recipe's proof ran the script with the one line
        has_trace = folder.has(profiles.trace_name(first["trial"]))
        self._sites = profiles.read_trace(folder, first["trial"]).get("sites", {}) if has_trace else {}
        self._trials = trials

    def with_line(self, recipe: Recipe) -> Mapping[str, bytes]:
        """The files of the patch without plain edits, if there is one."""
        made = patch.of(recipe, self._trials.sweep.target, self._sites, plainly=False)
        return made.files if made else {}

    def offer(self, recipe: Recipe, point: Point, trial_s: float) -> Generator[Task, Row, dict[str, Any]]:
        """With plain edits if they run, or else without. Returns what the recipe says of it."""
        refusal: str | None = "The training was not seen to be a Python script in this folder."
        for plainly in (True, False):
            if not (made := patch.of(recipe, self._trials.sweep.target, self._sites, plainly)):
                break
            if not (diff := made.diff()):
                return {"refusal": "It would show a secret that stands beside the lines that it changes."}
            if (self.has_run and not made.plain) or not (refusal := (yield from self._run(made, point, trial_s))):
                self.diff = diff
                return {"files": list(made.files), "plain": list(made.plain)}
        return {"refusal": refusal}

    def _run(self, made: patch.Patch, point: Point, trial_s: float) -> Generator[Task, Row, str | None]:
        """Returns why it cannot be offered."""
        tag = "patch" if made.plain else "patch-line"
        task = self._trials.timed(point, 0, tag, "the patched script", role=SEARCH, patched=made.files)
        try:
            row = yield from self._trials.run(task, trial_s)
        except OutOfTime:
            return "There was no time to try it. The same command goes on from here."
        return None if row["samples_per_s"] else f"The patched script failed: {row['error']}"
