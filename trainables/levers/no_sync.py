"""Where a step has several backward passes, DDP exchanges the gradients only in the last."""

from scalesweep.trainables.exchange.deferral import AXIS, Deferral
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training.training import Training


def install(training: Training, on: bool, patches: Patches) -> None:
    if on:
        Deferral(training, patches)


def observe(training: Training) -> bool | None:
    if len(training.wrappers.own) != 1 or training.steps.last_backwards < 2:
        return None
    return training.wrappers.calls[False] > 0 and AXIS not in training.tally.reasons


LEVER = Lever(Stage.EXCHANGE, Promise.ROUNDING, install, observe)
