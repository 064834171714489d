"""torch's threads, which the training's own calls can no longer change."""

import sys

import torch

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, pin, standing
from scalesweep.trainables.training.training import Training


def _set(count: int) -> None:
    if torch.get_num_threads() != count:  # only then, since the call makes a pool that slows each worker's start
        torch._C.set_num_threads(count)


def install(training: Training, count: int, patches: Patches) -> None:
    note = pin(patches, _set, observe(training), count)

    @patches.around(torch, "set_num_threads")
    def set_threads(original: Function, asked: int) -> None:
        is_library = sys._getframe(2).f_globals["__name__"].startswith(("torch.", "scalesweep."))
        (torch._C.set_num_threads if is_library else note)(asked)  # a loader's worker sets its own

    standing(training, "threads", patches)


def observe(training: Training) -> int:
    return torch.get_num_threads()


LEVER = Lever(Stage.PROCESS, Promise.ROUNDING, install, observe)
