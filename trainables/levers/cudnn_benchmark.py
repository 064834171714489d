"""`torch.backends.cudnn.benchmark`, which the training's own assignments can no longer change."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit

_set = torch._C._set_cudnn_benchmark


def apply(run: Run, on: bool) -> None:
    torch.backends.cudnn.benchmark = on
    vars(type(torch.backends.cudnn))["benchmark"].setter = torch._C._set_cudnn_benchmark = lambda *_: None


def can_act(run: Run) -> bool:
    """It chooses only among the algorithms of convolutions."""
    return any(weight.dim() > 2 for weight in run.all_weights())


def observe(run: Run) -> bool:
    return bool(torch.backends.cudnn.benchmark)


def suspect(run: Run, figures: dict[str, Any]) -> bool:
    """cuDNN tries all its algorithms again on each new shape."""
    return run.job.device == "cuda" and observe(run) and (figures["input_shapes"] or 0) > 1


@contextlib.contextmanager
def relieved(run: Run) -> Iterator[None]:
    _set(False)
    yield
    _set(True)


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    return sites.before_training(f"torch.backends.cudnn.benchmark = {on}")
