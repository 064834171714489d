"""`torch.backends.cudnn.benchmark`, which the training's own assignments can no longer change."""

import torch

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit


def apply(run: Run, on: bool) -> None:
    torch.backends.cudnn.benchmark = on
    vars(type(torch.backends.cudnn))["benchmark"].setter = torch._C._set_cudnn_benchmark = lambda *_: None


def observe(run: Run) -> bool:
    return bool(torch.backends.cudnn.benchmark)


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    return sites.before_training(f"torch.backends.cudnn.benchmark = {on}")
