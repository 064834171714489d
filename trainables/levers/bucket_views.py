"""Gradients lie in DDP's buckets, and need not be copied back after each exchange."""

from scalesweep.trainables.exchange.views import OPTION, Views
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training.training import Training


def install(training: Training, on: bool, patches: Patches) -> None:
    if on:
        training.wrappers.change(patches, lambda module, options: {OPTION: True})
        patches.add(training.steps.around_backward, Views(training).backward)


def observe(training: Training) -> bool | None:
    return next((bool(own.get(OPTION)) for own in training.wrappers.own.values()), None)


LEVER = Lever(Stage.EXCHANGE, Promise.SAME, install, observe)
