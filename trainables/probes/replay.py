"""Steps on batches that are already loaded: the pace of a job that never waits for data."""

import copy
import math
import time
from collections.abc import Generator
from typing import Any

import torch
from torch.utils.data import DataLoader

from scalesweep.trainables.data.deferred import Deferred
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.live.taps import Tap
from scalesweep.trainables.training import batches

SECONDS = 0.25
_BYTES = 2**28
_STEPS = 24  # that the replays take beside their timed ones

Held = list[tuple[Any, int]]  # batches, and their samples


class Replay:
    """Takes a few batches from each training loader, ends its workers, and hands those over in turn for ever."""

    def __init__(self) -> None:
        self.loader: DataLoader[Any] | None = None  # the first
        self.is_held = self.is_resident = False  # its whole dataset is in memory; on the card
        self.held: dict[Any, Held] = {}

    def __call__(self, tap: Tap) -> tuple[Any, int]:
        if (held := self.held.get(tap.record.identity)) is None:
            if self.loader is None:
                self.loader, self.is_held, self.is_resident = tap.loader, tap.is_held(), tap.is_held(("device",))
            held = self.held[tap.record.identity] = self._take(tap)
        held.append(held.pop(0))
        return batches.map_leaves(_alias, held[-1][0]), held[-1][1]

    def _take(self, tap: Tap) -> Held:
        """Several if they come quickly, since shapes may vary from one to the next."""
        held, deadline = [tap.fetch_any()], time.monotonic() + SECONDS
        size = sum(tensor.numel() * tensor.element_size() for tensor in batches.tensors(held[0][0]))
        while len(held) < 8 and (len(held) + 1) * size < _BYTES and time.monotonic() < deadline:
            held.append(tap.fetch_any())
        tap.close()
        held = [(batches.map_leaves(_placed, batch), size) for batch, size in held]
        usual = tap.loader.batch_size
        return [each for each in held if each[1] == usual] or held  # not an epoch's short last batch

    def count(self) -> int:
        return max(map(len, self.held.values()), default=1)

    def change(self, how: Any) -> None:
        for held in self.held.values():
            held[:] = [(how(batch), size) for batch, size in held]

    def move(self, device: torch.device) -> bool:
        """Returns whether there was anything to move."""
        there = all(tensor.device == device for tensor in batches.tensors(list(self.held.values())))
        self.change(lambda batch: batches.to_device(batch, device))
        return not (there and self.is_resident)


def past_the_end(run: Run, step_s: float) -> Generator[None, None, None]:
    """Of a long epoch, if that is near. A replay has no end, and a script may fail on one batch too many."""
    current, needed = run.iterations.current, _STEPS + min(400, int(4 * SECONDS / step_s))
    needed *= max(1, run.ledger.last_batches)
    if (
        current
        and not current.is_over()
        and (length := current.length or 0) > 2 * needed
        and run.job.settings["gpus"] == 1
    ):
        left = length - current.tap().given
        for _ in range(left + 1 if left < needed else 0):
            yield
            if run.iterations.current is not current:
                break


def _placed(leaf: Any) -> Any:
    return leaf.cuda() if isinstance(leaf, Deferred) else leaf


def _alias(leaf: Any) -> Any:
    """The training may reshape a batch in place, or move an object of its own."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().requires_grad_(leaf.requires_grad)
    return copy.copy(leaf) if hasattr(leaf, "to") else leaf


class Stopwatch:
    def __init__(self, run: Run, step_s: float = math.inf) -> None:
        self._run = run
        self.step_s = step_s  # the latest known, from which the next timing takes its length

    def length(self, period: int = 1) -> int:
        """Steps, the same on all ranks."""
        count = int(min(100, max(1, SECONDS / self.step_s)))
        return int(self._run.peers.agree([count - count % period if count > period else count])[0])

    def time_ms(self, period: int) -> Generator[None, None, float]:
        """Milliseconds a step. The host is not made to wait between the trial step and the timed ones."""
        clock, pauses = self._run.clock, self._run.iterations.pauses
        count = self.length(period)
        yield
        pauses.clear()
        begin = clock.mark()
        for _ in range(count):
            yield
        clock.wait(end := clock.mark())
        paused = sum(clock.between(pause.begin, pause.end) for pause in pauses)
        self.step_s = (clock.between(begin, end) - paused) / count
        return 1000 * self.step_s
