"""Autograd's anomaly mode, which the training's own calls can no longer change."""

import torch

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, pin, standing
from scalesweep.trainables.training.training import Training


def install(training: Training, on: bool, patches: Patches) -> None:
    patches.set(torch, "set_anomaly_enabled", pin(patches, torch._C.set_anomaly_enabled, observe(training), on))
    standing(training, "detect_anomaly", patches)


def observe(training: Training) -> bool:
    return torch.is_anomaly_enabled()


LEVER = Lever(Stage.PROCESS, Promise.SAME, install, observe)
