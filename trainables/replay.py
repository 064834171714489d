"""Steps on batches that are already loaded: the pace of a job that never waits for data."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from scalesweep.trainables import batches
from scalesweep.trainables.feed import Feed
from scalesweep.trainables.job import Job
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.trainer import Trainer

SECONDS = 0.25
_REHEARSAL_WORKERS = 4


class Replayer:
    def __init__(self, trainer: Trainer, agree: Callable[[list[float]], list[float]], step_s: float = math.inf) -> None:
        self.trainer, self.agree = trainer, agree
        self.step_s = step_s  # the latest known, from which the next replay takes its length

    def steps(self, held: list[Any], count: int, exchange: bool = True) -> None:
        supply = itertools.cycle(held)
        for _ in range(count):
            for left in reversed(range(self.trainer.accumulate)):
                self.trainer.backward(next(supply), exchange and not left)
            self.trainer.update()

    def time_ms(self, held: list[Any], exchange: bool = True) -> float:
        """Milliseconds a step. The host is not made to wait between the trial step and the timed ones."""
        clock = Clock(self.trainer.device)
        self.steps(held, 1, exchange)
        count = int(self.agree([min(100, max(1, SECONDS / self.step_s))])[0])
        count -= count % len(held) if count > len(held) else 0
        begin = clock.mark()
        self.steps(held, count, exchange)
        clock.wait(end := clock.mark())
        self.step_s = clock.between(begin, end) / count
        return 1000 * self.step_s


def _alike(held: list[Any]) -> bool:
    """Text and opaque objects may cost more in one batch than in the next, and a step may change the latter."""
    shapes = {tuple(tensor.shape for tensor in batches.tensors(batch)) for batch in held}
    return len(shapes) == 1 and all(isinstance(leaf, torch.Tensor | None) for leaf in batches.leaves(held))


def rehearse(job: Job, make_feed: Callable[[Job], Feed], replayer: Replayer) -> dict[str, float]:
    """Warms up and replays before the job's own loader starts. Finds nothing unless the batches are alike.

    The batches come from workers, since a dataset may open files that a later fork must not share.
    """
    workers = min(job.settings["workers"], _REHEARSAL_WORKERS)
    feed = make_feed(replace(job, settings={**job.settings, "workers": workers, "prefetch_factor": 1}))
    held = [feed.next()[0] for _ in range(max(2, workers))]
    replayer.steps(held, 1)
    feed.close()  # not before that slow step, in which the workers finish what they have begun
    if replayer.agree([not _alike(held)])[0]:
        return {}
    found = {"replay_host_ms": min(replayer.time_ms(held) for _ in range(2))}
    if {"data", "pin_memory"} & set(job.swept):
        found["replay_device_ms"] = replayer.time_ms([replayer.trainer.place(batch) for batch in held])
    return found
