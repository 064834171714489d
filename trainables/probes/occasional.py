"""Brings on what the timed window did not meet: an epoch's end, and what comes every so many steps or epochs."""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.live import loops
from scalesweep.trainables.live.length import Length
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.probes import leaps, periodic, renewal
from scalesweep.trainables.probes.periodic import Cycle, Test
from scalesweep.trainables.probes.turns import OTHER, Lap, Shortcut, Turn
from scalesweep.trainables.vocabulary.job import Report

_LEAST_SECONDS = 0.05  # less is the probe's own
_PATIENCE_SECONDS, _PATIENCE_SHARE = 10, 0.1  # for one turn; of the trial's time, if that is more
_LONGEST_LAP_SECONDS = _SHORT_VALIDATION_SECONDS = 3

Kind = TypeVar("Kind", bound=Turn)


def may_come(run: Run) -> bool:
    """Ranks, or real files, might come to harm from work that is not due."""
    return bool(run.job.command and run.job.settings["gpus"] == 1 and not run.job.side_effects)


class Occasional:
    def __init__(self, run: Run, report: Report, length: Length) -> None:
        """Make it when the window ends."""
        self._run, self._report, self._window_end = run, report, run.iterations.steps
        self._length, self._epochs = length, length.epochs_begun()
        self._step = partial(Turn, run, False)
        self._end: Callable[[], Turn] = partial(Turn, run, True)  # of an epoch
        self._owed: Any = Counter()  # seconds for each step, by kind
        self._filling_s = 0.0
        self._of_steps: periodic.Readings = {}
        self._lost: list[set[str]] = []  # at each epoch's end, the levers whose work would not have lasted

    def shares(self, has_loader: bool) -> Iterator[dict[str, Any] | None]:
        """A step's share of each kind that the window has no figure for, and a length that only laps show."""
        figures, can_end_epochs = dict(self._report.figures), has_loader
        epoch, window, step_s = figures["epoch_steps"], figures["window_steps"], figures["step_ms"] / 1000
        is_in_window = figures["whole_epochs"]
        if loop := self._length.epochs_loop():  # its loader, if any, may end at other times
            self._end = partial(Shortcut, self._run, self._length.leave, step_s)
            can_end_epochs = bool(leaps.source(loop))
            figures["whole_epochs"], is_in_window = window >= 2 * epoch, self._window_end % epoch < window
        is_filling = self._run.training.tally.cold_passes > 1 and not figures.get("validation_ms")
        # A first validation also loads kernels and fills the dataset's own caches. A short one is mostly that.
        is_first = figures.get("validations") == 1 and figures["validation_s"] < _SHORT_VALIDATION_SECONDS
        is_cold = is_first and can_end_epochs and figures.pop("validation_ms", None)
        with _validating_in_each_epoch() as usual_epochs:
            yield from self._every_few_steps(figures)
        self._owed["validation"] /= usual_epochs
        yield self._found(figures)
        if can_end_epochs and epoch and (is_filling or is_cold or not figures["whole_epochs"]):
            yield from self._after_epochs(figures, is_in_window)
        elif not has_loader and self._window_end * step_s < self._epochs * _LONGEST_LAP_SECONDS:
            yield from self._in_laps(figures)
        yield self._found(figures)
        if has_loader and can_end_epochs and epoch and renewal.matters(self._run):
            yield (yield from self._renewed(figures))

    def _found(self, figures: dict[str, Any]) -> dict[str, float]:
        found = {f"{kind}_ms": 1000 * each for kind, each in (+self._owed).items() if not figures.get(f"{kind}_ms")}
        return found | ({"startup_s": figures["startup_s"] + self._filling_s} if "startup_s" in figures else {})

    def _every_few_steps(self, figures: dict[str, Any]) -> Generator[None, None, None]:
        if not (first := (yield from self._turn(self._step))).readings:
            return
        second = yield from self._turn(self._step, dict.fromkeys(first.readings))
        window, epoch = figures["window_steps"], figures["epoch_steps"]
        since, self._of_steps = self._run.iterations.steps - self._window_end, first.readings
        cycles = {
            test: cycle
            for test, cycle in periodic.cycles(first.readings, second.readings).items()
            if cycle.length > window / 2 and not (epoch and cycle.length > epoch and test.starts_again())
        }
        usual = Counter({OTHER: max(first.seconds[OTHER], second.seconds[OTHER])})
        for cycle, seconds in (yield from self._brought_on(cycles, usual, partial(self._turn, self._step))).items():
            is_in_window = (cycle.ago - since) % cycle.length < window
            self._owe(seconds, cycle.length, has_other=not is_in_window)

    def _epochs_to_come(self, figures: dict[str, Any]) -> float:
        epoch = figures["epoch_steps"]
        return float(figures.get("run_steps", math.inf) / epoch - self._run.iterations.steps // epoch)

    def _renewed(self, figures: dict[str, Any]) -> Generator[None, None, dict[str, Any]]:
        """It takes two epochs' ends to show that a change comes at each."""
        while len(self._lost) < 2 and all(self._lost) and self._epochs_to_come(figures) > 1:
            yield from self._end_epoch()
        lost = set.intersection(*self._lost or [set()])
        self._report.flags += ["dataset_changes"] * ("cache" in lost)
        return {"inert_axes": ",".join([*filter(None, [figures["inert_axes"]]), *lost - {"cache"}])}

    def _after_epochs(self, figures: dict[str, Any], is_in_window: bool) -> Iterator[None]:
        """The first is cold, and what does not come again has no known period."""
        epoch, has_other = figures["epoch_steps"], not is_in_window
        if (to_come := self._epochs_to_come(figures)) <= 1:  # ending the last would end the script
            return
        first = yield from self._end_epoch()
        tests, cold = self._of_epochs(first), _beyond(first.seconds, Counter())
        if not (tests or cold):
            return
        if to_come <= 2:
            self._owe({} if tests or first.is_cold else cold, epoch, has_other)
            return
        second = last = yield from self._end_epoch(dict.fromkeys(tests))
        cycles = periodic.cycles(tests, second.readings)
        cycles = {test: cycle for test, cycle in cycles.items() if cycle.length > 1}
        if second.is_cold or not all(cycle.ago for cycle in cycles.values()):
            last = yield from self._end_epoch(dict.fromkeys(cycles, False))
            self._filling_s += second.is_cold * (first.seconds["validation"] + second.seconds["validation"])
        again = {kind: last.seconds[kind] for kind in cold}
        self._owe(_beyond(again, Counter()), epoch, has_other)
        for cycle, seconds in (yield from self._brought_on(cycles, last.seconds, self._end_epoch)).items():
            self._owe(seconds, cycle.length * epoch, has_other=not figures["whole_epochs"])

    def _in_laps(self, figures: dict[str, Any]) -> Iterator[dict[str, Any] | None]:
        """Short epochs without a loader. The first lap is only the rest of one."""
        lap = partial(Lap, self._run, self._length.epochs_begun)
        first = yield from self._turn(lap)
        tests = self._of_epochs(first)
        if not tests and "run_steps" in figures:
            return
        last = yield from self._turn(lap, dict.fromkeys(tests))
        yield {} if "run_steps" in figures else self._length.given_epoch(last.steps)
        since, window = self._length.epochs_begun() - self._epochs, figures["window_steps"] / last.steps
        cycles = periodic.cycles(tests, last.readings)
        cycles = {test: cycle for test, cycle in cycles.items() if cycle.length > max(1, window / 2)}
        if not all(cycle.ago for cycle in cycles.values()):
            last = yield from self._turn(lap, dict.fromkeys(cycles, False))
        for cycle, seconds in (yield from self._brought_on(cycles, last.seconds, partial(self._turn, lap))).items():
            self._owe(seconds, cycle.length * last.steps, has_other=(cycle.ago - since) % cycle.length >= window)

    def _of_epochs(self, turn: Turn) -> periodic.Readings:
        """The tests that an epoch's end makes once, and that the steps do not make."""
        return {each: read for each, read in turn.readings.items() if each not in self._of_steps and len(read) == 1}

    def _brought_on(
        self, cycles: Mapping[Test, Cycle], usual: Any, take: Callable[[periodic.Outcomes], Generator[None, None, Turn]]
    ) -> Generator[None, None, dict[Cycle, dict[str, float]]]:
        """What the tests of each cycle add to a turn. All hold together first, since the first time is cold."""
        found: dict[Cycle, dict[str, float]] = {}
        if not cycles:
            return found
        cold = yield from take(dict.fromkeys(cycles, True))
        for cycle in sorted(set(cycles.values())) if _beyond(cold.seconds, usual) else ():
            outcomes = {test: own == cycle for test, own in cycles.items()}
            if (turn := (yield from take(outcomes))).is_cold:
                self._filling_s += cold.seconds["validation"] + turn.seconds["validation"]
                turn = yield from take(outcomes)
            found[cycle] = _beyond(turn.seconds, usual)
        return found

    def _owe(self, seconds: Mapping[str, float], steps: float, has_other: bool) -> None:
        """Without `has_other`, the step's own time holds that kind already."""
        self._owed.update({kind: each / steps for kind, each in seconds.items() if has_other or kind != OTHER})

    def _turn(self, make: Callable[[], Kind], outcomes: periodic.Outcomes | None = None) -> Generator[None, None, Kind]:
        with self._impatiently():
            yield from (turn := make()).take(outcomes)
        return turn

    def _end_epoch(self, outcomes: periodic.Outcomes | None = None) -> Generator[None, None, Turn]:
        before = renewal.Renewal(self._run) if renewal.matters(self._run) else None
        turn = yield from self._turn(self._end, outcomes)
        if before:
            self._lost.append(before.found())
        return turn

    @contextlib.contextmanager
    def _impatiently(self) -> Iterator[None]:
        """Such work may take hours, and nothing can interrupt it. So the trial ends there, with what it has."""
        job, report = self._run.job, self._report
        seconds = max(_PATIENCE_SECONDS, _PATIENCE_SHARE * min(job.budget_s, job.measure.timeout_seconds))
        last = replace(report, final=True, flags=[*report.flags, "long_pause"])
        timer = threading.Timer(seconds + 8 * report.figures["step_ms"] / 1000, self._run.send, [last])
        timer.daemon = True  # the script may end
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


@contextlib.contextmanager
def _validating_in_each_epoch() -> Iterator[int]:
    """Lightning counts the steps to a validation only in every so many epochs. Gives that number."""
    trainer = loops.trainer(loops.LIGHTNING, "check_val_every_n_epoch")
    with Patches() as patches:
        if (epochs := (trainer and trainer.check_val_every_n_epoch) or 1) > 1:
            patches.set(trainer, "check_val_every_n_epoch", 1)
        yield epochs


def _beyond(seconds: Mapping[str, float], usual: Any) -> dict[str, float]:
    """Other work must stand out from the noise of what it is measured beside."""
    more = {kind: each - usual[kind] for kind, each in seconds.items()}
    return {kind: each for kind, each in more.items() if each > usual[kind] / 2 + _LEAST_SECONDS * (kind == OTHER)}
