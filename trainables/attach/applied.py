"""The real training under `scalesweep apply`: the levers, and no watcher."""

import sys
from typing import NoReturn

from scalesweep.trainables.attach.run import Run


class Applied(Run):
    def begin(self) -> None:
        """The first two steps show which modules are the models, as they did in the trials."""
        self.loaders.watch(tapped=False)
        self.models.watch()
        self.steps.watch()

    def _on_step(self, skipped: bool) -> None:
        self.passes.steps += 1
        if self.passes.steps == 2:
            self.models.stop_looking()
            self.models.take_out()
            self.steps.retire()
            if not self.models.all:
                print(f"scalesweep: no model on {self.job.device} was found to apply the recipe to.", file=sys.stderr)

    def abort(self, error: BaseException) -> NoReturn:
        raise SystemExit(f"scalesweep: {error}") from error
