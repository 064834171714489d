"""Batch statistics over all GPUs, or over each one's own batch."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from scalesweep.trainables.attach.models import Model
from scalesweep.trainables.attach.run import Run


class _LocalBatchNorm(_BatchNorm):
    def _check_input_dim(self, input: torch.Tensor) -> None:
        """Like SyncBatchNorm, it takes any."""


def apply(run: Run, on: bool) -> None:
    def convert(model: Model) -> None:
        """Changes each layer's class, so that the script's references to it stay true."""
        for layer in model.module.modules():
            if on and type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                layer.__class__, vars(layer)["process_group"] = nn.SyncBatchNorm, None
            elif not on and type(layer) is nn.SyncBatchNorm:
                layer.__class__ = _LocalBatchNorm  # type: ignore[assignment]

    if run.job.settings["gpus"] > 1:
        run.models.on_new.append(convert)


def observe(run: Run) -> bool | None:
    norms = [each for model in run.models.trained() for each in model.module.modules() if isinstance(each, _BatchNorm)]
    if not norms or run.job.settings["gpus"] == 1:
        return None
    return all(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
