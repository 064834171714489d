"""Whether torch and cuDNN keep to algorithms that give the same bits each time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit

_set_torch, _set_cudnn = torch._C._set_deterministic_algorithms, torch._C._set_cudnn_deterministic


def apply(run: Run, on: bool) -> None:
    _set_torch(on, warn_only=True)
    _set_cudnn(on)
    vars(torch._C)["_set_deterministic_algorithms"] = lambda *_, **__: None
    vars(type(torch.backends.cudnn))["deterministic"].setter = lambda *_: None


def observe(run: Run) -> bool:
    return torch.are_deterministic_algorithms_enabled() or bool(torch.backends.cudnn.deterministic)


def suspect(run: Run, figures: dict[str, Any]) -> bool:
    return observe(run) if run.job.device == "cuda" else torch.are_deterministic_algorithms_enabled()


@contextlib.contextmanager
def relieved(run: Run) -> Iterator[None]:
    on, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    in_cudnn = torch.backends.cudnn.deterministic
    _set_torch(False)
    _set_cudnn(False)
    yield
    _set_torch(on, warn_only=warns)
    _set_cudnn(in_cudnn)


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    return sites.before_training(f"torch.use_deterministic_algorithms({on})\ntorch.backends.cudnn.deterministic = {on}")
