"""Times one step, or one early end of an epoch, and the validation, checkpoints and other work that it holds."""

import time
from collections import Counter
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any

import torch

from scalesweep.trainables.hooks import saves
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.live import loops
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.live.taps import Tap
from scalesweep.trainables.probes import periodic
from scalesweep.trainables.probes.leaps import Leap
from scalesweep.trainables.timing.clock import Mark
from scalesweep.trainables.training.model import Model

OTHER = "between_epochs"
_VALIDATION_SECONDS = 1  # after which the rest of a validation's loader is left out, and costed at the same pace
_PATIENCE = 4  # steps in which the loader must be asked for a batch


def _evaluated(enter: Function, *args: Any) -> Any:
    return enter(*args) if torch.is_grad_enabled() else periodic.untraced(enter, *args)


class Turn:
    readings: periodic.Readings
    _leap: Leap | None = None

    def __init__(self, run: Run, ends_epoch: bool) -> None:
        self.seconds: Any = Counter()  # by kind of pause
        self.is_cold = False  # a cache was not yet full
        self._run, self._ends_epoch, self._is_due = run, ends_epoch, ends_epoch
        self._began = self._left_out_s = 0.0
        self._unsure: Any = None  # a validation whose length is not known, and which so runs whole
        self._marks: list[Mark] = []  # around the step; or of the epoch's end, and of the next one's first fetch

    def take(self, outcomes: periodic.Outcomes | None) -> Generator[None, None, None]:
        run, clock, cold_passes = self._run, self._run.clock, self._run.training.tally.cold_passes
        saves.finish()  # the steps until it is due would have given it time
        run.iterations.pauses.clear()
        with Patches() as patches, periodic.traced(outcomes, run.counting.is_compiled, self._leap) as self.readings:
            patches.around(Tap, "__next__")(self._next)
            patches.around(Model, "enter")(_evaluated)
            if not run.iterations.evaluates_at_each_step():  # nor will the next turn's validation make it seem so
                patches.set(run.iterations, "last_eval_step", run.iterations.last_eval_step)
            engine, current = self._ends_epoch and loops.trainer(("ignite",), "state"), run.iterations.current
            if engine and current and engine.state.epoch_length == current.length:
                patches.set(engine.state, "epoch_length", None)  # or it would only start its loader again
                patches.set(engine, "_is_done", lambda _: False)  # which reckons with that length
            yield from self._until_over()
        clock.wait(clock.mark())
        for pause in run.iterations.pauses if not self._is_due else ():
            self.seconds[pause.kind] += clock.between(pause.begin, pause.end)
        if len(self._marks) > 1:
            self.seconds[OTHER] = clock.between(*self._marks) - self.seconds.total()
        self.seconds["validation"] += self._left_out_s
        self.is_cold = run.training.tally.cold_passes != cold_passes

    def _until_over(self) -> Generator[None, None, None]:
        if not self._ends_epoch:
            begin = self._run.clock.mark()
            yield
            self._marks = [begin, self._run.clock.mark()]
        for _ in range(_PATIENCE):
            if len(self._marks) < 2:
                yield

    def _next(self, original: Function, tap: Tap) -> Any:
        record = tap.record
        if record.identity in self._run.iterations.trained:
            if ends := self._is_due and record is self._run.iterations.current:
                self._is_due = False
            if ends or (len(self._marks) == 1 and not record.begun):
                self._marks.append(self._run.clock.mark())
        else:
            ends = not self._is_due and self._is_enough(tap)
        if ends:
            record.exhausted = True
            raise StopIteration
        return periodic.untraced(original, tap)

    def _is_enough(self, tap: Tap) -> bool:
        """Workers deliver in rounds, of which the first also pays for their start."""
        clock, size = self._run.clock, max(1, tap.record.workers)
        rounds, rest = divmod(tap.given, size)
        if (
            rest
            or not tap.record.length
            or tap.record is self._unsure
            or (rounds > 1 and time.monotonic() < self._began + _VALIDATION_SECONDS)
        ):
            return False
        if not (wanted := loops.taken(tap.record.length)):
            self._unsure = tap.record
            return False
        clock.wait(clock.mark())
        if rounds <= 1:
            self._began = time.monotonic()
            return False
        self._left_out_s += (time.monotonic() - self._began) / (tap.given - size) * (wanted - tap.given)
        return True


class Shortcut(Turn):
    """Up to the first step of the next epoch, with the rest of this one's loop left out."""

    def __init__(self, run: Run, leave: Callable[[], tuple[FrameType, Any]], step_s: float) -> None:
        super().__init__(run, False)
        self._leap, self._step_s = Leap(*leave()), step_s

    def take(self, outcomes: periodic.Outcomes | None) -> Generator[None, None, None]:
        yield from super().take(outcomes)
        self.seconds[OTHER] = max(0, self.seconds[OTHER] - self._step_s)


class Lap(Turn):
    """Up to the first step of the next epoch, where this one cannot be ended early."""

    def __init__(self, run: Run, epoch: Callable[[], int]) -> None:
        super().__init__(run, False)
        self.steps, self._epoch = 0, epoch

    def _until_over(self) -> Generator[None, None, None]:
        begin, epoch = self._run.clock.mark(), self._epoch()
        while self._epoch() == epoch:
            self.steps += 1
            yield
        self._marks = [begin, self._run.clock.mark()]
