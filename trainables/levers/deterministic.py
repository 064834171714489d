"""Whether torch and cuDNN keep to algorithms that give the same bits each time."""

import torch

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, pin, standing
from scalesweep.trainables.training.training import Training

_set_torch, _set_cudnn = torch._C._set_deterministic_algorithms, torch._C._set_cudnn_deterministic


def install(training: Training, on: bool, patches: Patches) -> None:
    was_on, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    note = pin(patches, _set_torch, was_on, on)
    note(was_on, warn_only=warns)
    _set_torch(on, warn_only=True)
    patches.set(torch._C, "_set_deterministic_algorithms", note)
    in_cudnn = pin(patches, _set_cudnn, torch.backends.cudnn.deterministic, on)
    patches.set(vars(type(torch.backends.cudnn))["deterministic"], "setter", in_cudnn)
    standing(training, "deterministic", patches)


def observe(training: Training) -> bool:
    return torch.are_deterministic_algorithms_enabled() or bool(torch.backends.cudnn.deterministic)


LEVER = Lever(Stage.PROCESS, Promise.ROUNDING, install, observe)
