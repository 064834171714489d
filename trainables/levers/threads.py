"""torch's threads. The rank starts with the count in its environment; the training may not change it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from scalesweep.trainables import limits
from scalesweep.trainables.attach.patching import Function, around
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit


def apply(run: Run, count: int) -> None:
    if torch.get_num_threads() != count:  # only then, since the call makes a pool that slows each worker's start
        torch.set_num_threads(count)

    @around(torch, "set_num_threads")
    def set_threads(original: Function, asked: int) -> None:
        if sys._getframe(2).f_globals["__name__"].startswith(("torch.", "scalesweep.")):  # as a loader's worker does
            original(asked)


def observe(run: Run) -> int:
    return torch.get_num_threads()


def _own_cores() -> int:
    return max(1, limits.cores() // limits.local_ranks())


def suspect(run: Run, figures: dict[str, Any]) -> bool:
    return observe(run) > _own_cores()


@contextlib.contextmanager
def relieved(run: Run) -> Iterator[None]:
    before = observe(run)
    torch._C.set_num_threads(_own_cores())
    yield
    torch._C.set_num_threads(before)


def paste(run: Run, sites: Sites, count: int) -> list[Edit]:
    return sites.before_training(f"torch.set_num_threads({count})")
