"""`torch.backends.cudnn.benchmark`, which the training's own assignments can no longer change."""

import torch

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, pin, standing
from scalesweep.trainables.training.training import Training

_set = torch._C._set_cudnn_benchmark


def install(training: Training, on: bool, patches: Patches) -> None:
    note = pin(patches, _set, observe(training), on)
    patches.set(vars(type(torch.backends.cudnn))["benchmark"], "setter", note)
    patches.set(torch._C, "_set_cudnn_benchmark", note)
    standing(training, "cudnn_benchmark", patches)


def observe(training: Training) -> bool:
    return bool(torch.backends.cudnn.benchmark)


def can_act(training: Training) -> bool:
    """It chooses only among the algorithms of convolutions."""
    return any(weight.dim() > 2 for weight in training.all_weights())


LEVER = Lever(Stage.PROCESS, Promise.ROUNDING, install, observe, can_act)
