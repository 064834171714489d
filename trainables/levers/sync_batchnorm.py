"""Batch statistics over all GPUs, or over each one's own batch."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, standing
from scalesweep.trainables.training.model import Model
from scalesweep.trainables.training.training import Training


class _LocalBatchNorm(_BatchNorm):
    def _check_input_dim(self, input: torch.Tensor) -> None:
        """Like SyncBatchNorm, it takes any."""


def install(training: Training, on: bool, patches: Patches) -> None:
    def convert(model: Model) -> None:
        """Changes each layer's class, so that the script's references to it stay true."""
        for layer in model.module.modules():
            if type(layer) in ((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d) if on else (nn.SyncBatchNorm,)):
                patches.callback(setattr, layer, "__class__", type(layer))
                layer.__class__ = nn.SyncBatchNorm if on else _LocalBatchNorm
                vars(layer).setdefault("process_group", None)

    for model in training.models.all:
        convert(model)
    patches.add(training.models.on_new, convert)
    standing(training, "sync_batchnorm", patches)


def observe(training: Training) -> bool | None:
    norms = [each for model in training.models.all for each in model.module.modules() if isinstance(each, _BatchNorm)]
    return all(isinstance(norm, nn.SyncBatchNorm) for norm in norms) if norms else None


LEVER = Lever(Stage.MODEL, Promise.ALLOWED, install, observe)
