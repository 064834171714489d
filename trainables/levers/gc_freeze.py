"""Hides all that exists after the first step from Python's collector, and makes its full passes rare."""

import gc

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, standing
from scalesweep.trainables.training.training import Training

_RARE = 1000  # younger passes to a full one; Python's default is 10


def install(training: Training, on: bool, patches: Patches) -> None:
    if not on:
        return
    is_scripts_own = gc.get_freeze_count() > 1000

    def freeze() -> None:
        if "gc_freeze" in training.tally.standing:
            gc.freeze()

    def thaw() -> None:
        """A new optimizer may be for a new model, and the old one's memory must be collectable."""
        if training.steps.count and training.models.is_looking and not is_scripts_own:
            gc.unfreeze()
            gc.collect()
            training.steps.after(1, freeze)

    patches.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(*gc.get_threshold()[:2], _RARE)
    if not is_scripts_own:
        patches.callback(gc.unfreeze)
    patches.add(training.steps.on_optimizer, thaw)
    standing(training, "gc_freeze", patches)
    if training.steps.count:
        freeze()
    else:
        training.steps.after(1, freeze)


LEVER = Lever(Stage.PROCESS, Promise.SAME, install, lambda training: gc.get_threshold()[2] >= _RARE)
