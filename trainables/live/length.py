"""How many steps the script would take if it ran to its end: from its framework, its scheduler or its loops.

Where that is in any doubt, as in a loop that the loss or the clock may break off, there is no answer.
"""

import argparse
import ast
import contextlib
import math
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from scalesweep.trainables.live import loops
from scalesweep.trainables.live.loops import Unknown
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.training import origins

_EARLY_STEP = 1  # reading the source takes time, which must fall in the warm-up
_LEAST_EPOCH = 20  # steps. Beside a loader, a shorter loop is part of a step, as the turns of a critic are
_OPTIONS = ("args", "cfg", "config", "FLAGS")
_AROUND_A_STEP = (None, origins.OURS, origins.STANDARD, "torch", "accelerate")


class _Loop(NamedTuple):
    frame: FrameType
    node: Any

    def items(self) -> Any:
        return loops.items(self.node, self.frame)

    def at(self) -> int | None:
        """In a range, the index that it has reached."""
        items, target = self.items(), self.node.target
        counter = target.elts[-1] if isinstance(target, ast.Tuple) else target
        return items.index(loops.value(counter, self.frame)) if isinstance(items, range) else None

    def is_of_phases(self) -> bool:
        """As in `for phase in ("train", "val")`, with the step under `if phase == "train"`. One turn has steps."""
        with contextlib.suppress(Exception):
            name, phases = self.node.target.id, self.items()
            if isinstance(phases, list | tuple) and all(type(each) is str for each in phases):
                conditions = loops.conditions(self.node, self.frame)
                return any(f"{name} == {each!r}" in conditions for each in phases)
        return False


class Length:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._early: float | None = None
        self._early_batches = math.nan  # that a framework had begun
        self._outer: tuple[_Loop, int] | None = None  # the loop of epochs, and its index at the early step
        self._gaps: dict[ast.AST, int] = {}  # of the comparisons that end a loop, at the early step
        self._rounds = 1  # of the loops around one that counts, which are the epochs, whenever a loader may end
        self._known: dict[str, Any] = {}
        self._is_settled = False  # the loops no longer keep pace with the steps
        run.after_step[_EARLY_STEP].append(self._note)

    def _note(self) -> None:
        with contextlib.suppress(Exception):
            self._early_batches = _batches()[0]
        with contextlib.suppress(Exception):
            for loop in (nest := list(_loops())):
                for node in (each for test in loops.exits(loop.node) for each in ast.walk(test)):
                    if (gap := _gap(node, loop.frame)) is not None:
                        self._gaps[node] = gap
            if len(nest) > 1 and (index := nest[0].at()) is not None:
                self._outer = nest[0], index
            self._early = _position(nest)

    def epochs_begun(self) -> int:
        """Since the early step, by the outermost loop. 0 where that cannot be read."""
        with contextlib.suppress(Exception):
            return self._outer[0].at() - self._outer[1]  # type: ignore[index, operator]
        return 0

    def given_epoch(self, steps: int) -> dict[str, Any]:
        """From the steps that one turn of the outermost loop was seen to take, if the others took as many."""
        with contextlib.suppress(Exception):
            first, *inner = _loops()
            is_even = abs((self._run.iterations.steps - _EARLY_STEP) / steps - self.epochs_begun()) < 1
            if is_even and not any(loops.is_open(loop.node) for loop in inner) and self._broken_off(first) == math.inf:
                run_steps = float(steps * len(first.items()))
                return {"run_steps": run_steps, "epoch_steps": steps, "length_source": self._source(first)}
        return {}

    def _source(self, loop: _Loop) -> str:
        return f"the loop at {origins.shown(loop.frame.f_code.co_filename, self._run.job.folder)}:{loop.node.lineno}"

    def epochs_loop(self) -> Any:
        """The one that is run once in each epoch, where it counts the steps itself."""
        return list(_loops())[-1].node if "epoch_steps" in self._known else None

    def leave(self) -> _Loop:
        """That loop, for a probe that is about to end it early."""
        self._is_settled = True
        return list(_loops())[-1]

    def figures(self, epoch_steps: float | None) -> dict[str, Any]:
        if not self._is_settled:
            self._known = self._found(epoch_steps)
        return self._known

    def _found(self, epoch_steps: float | None) -> dict[str, Any]:
        for find in (
            _of_framework,
            self._of_batches,
            lambda: _of_scheduler(self._run.iterations.steps),
            lambda: self._of_loops(epoch_steps),
        ):
            with contextlib.suppress(Exception):  # it reads the script's own objects, which may raise anything
                steps, source = find()
                if 0 < steps < math.inf:
                    found = {"run_steps": float(steps), "length_source": source}
                    are_epochs = self._rounds > 1 and steps / self._rounds >= min(epoch_steps or 0, _LEAST_EPOCH)
                    return found | ({"epoch_steps": steps / self._rounds} if are_epochs else {})
        return {}

    def _of_batches(self) -> tuple[float, str]:
        """A step may take several, and a resumed run does not begin at the first."""
        (begun, total, source), steps = _batches(), self._run.iterations.steps
        return steps + (total - begun) * (steps - _EARLY_STEP) // (begun - self._early_batches), source

    def _of_loops(self, epoch_steps: float | None) -> tuple[float, str]:
        first, *inner = nest = list(_loops())
        if isinstance(first.node, ast.While) or loops.called(first.node.iter) == "count":
            return self._broken_off(first), self._source(first)
        steps, rounds = self._to_the_end(nest, epoch_steps)
        end, sooner = min(steps, self._broken_off(first)), min(map(self._broken_off, inner), default=math.inf)
        if sooner < end - steps / rounds:  # its count may or may not start again in the next round
            raise Unknown
        self._rounds = rounds if end == steps and nest[-1].at() is not None else 1
        return min(end, sooner), self._source(next(each for each in nest if len(each.items()) > 1))

    def _to_the_end(self, nest: list[_Loop], epoch_steps: float | None) -> tuple[int, int]:
        """The steps if nothing breaks off, and how often the innermost loop is then run."""
        *outer, inner = nest
        frames = loops.frames()
        inside = frames[frames.index(nest[0].frame) :]
        if any(origins.owner(each.f_code.co_filename) not in _AROUND_A_STEP for each in inside):
            raise Unknown  # a library may have a loop of its own
        if any(loop.at() is None for loop in outer):
            raise Unknown
        current, rounds = self._run.iterations.current, math.prod(len(loop.items()) for loop in outer)
        if inner.at() is not None and self._early is not None:
            taken, position = self._run.iterations.steps, _position(nest)  # the first turns may have had no steps
            pace = (taken - _EARLY_STEP) / (position - self._early)
            return taken + math.floor(round((rounds * len(inner.items()) - 1 - position) * pace, 6)), rounds
        if current and epoch_steps and len(inner.items()) == current.length:
            return round(rounds * epoch_steps), rounds
        raise Unknown

    def _broken_off(self, loop: _Loop) -> float:
        """After which step, to within one."""
        return min((self._turns(test, loop.frame, True) for test in loops.exits(loop.node)), default=math.inf)

    def _turns(self, test: Any, frame: FrameType, wanted: bool) -> float:
        """The step from which a condition has that value. Only a count that moves with each step is foreseen."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self._turns(test.operand, frame, not wanted)
        if isinstance(test, ast.BoolOp):
            needs_all = isinstance(test.op, ast.And) == wanted
            if needs_all and any(self._never(each, frame, wanted) for each in test.values):
                return math.inf
            return (max if needs_all else min)(self._turns(each, frame, wanted) for each in test.values)
        steps, gap, early = self._run.iterations.steps, _gap(test, frame), self._gaps.get(test)
        if gap is None or early is None or gap == early:
            if bool(loops.value(test, frame)) == wanted:  # a setting, as in `limit is not None and step >= limit`
                return 0
            if _is_of_options(test, frame):
                return math.inf
            raise Unknown
        pace, rest = divmod(gap - early, steps - _EARLY_STEP)
        if rest:
            raise Unknown
        if gap / pace <= 0:
            return steps + math.ceil(-gap / pace)
        if isinstance(test.ops[0], ast.Eq if wanted else ast.NotEq):
            return math.inf  # it is past, as `step == 0` is
        raise Unknown

    def _never(self, test: Any, frame: FrameType, wanted: bool) -> bool:
        with contextlib.suppress(Exception):
            return self._turns(test, frame, wanted) == math.inf
        return False


def _of_framework() -> tuple[float, str]:
    if trainer := loops.trainer(("transformers",), "state"):
        return trainer.state.max_steps, "the Trainer"
    if trainer := loops.trainer(loops.LIGHTNING, "fit_loop"):
        return trainer.estimated_stepping_batches, "the Trainer"
    raise Unknown


def _batches() -> tuple[int, int, str]:
    """Those begun and those in all, where a framework counts them in place of steps."""
    if engine := loops.trainer(("ignite",), "state"):
        state = engine.state
        return state.iteration, state.max_iters or state.max_epochs * state.epoch_length, "the Engine"
    if loop := loops.trainer(("mmengine",), "_max_iters"):
        return loop.iter + 1, loop.max_iters, "the Runner"
    raise Unknown


def _of_scheduler(steps: int) -> tuple[float, str]:
    """Only this one refuses to go beyond its length."""
    held = (value for frame in origins.stack() for value in list(frame.f_locals.values()))
    scheduler = next(each for each in held if type(each) is torch.optim.lr_scheduler.OneCycleLR)
    if abs(scheduler.last_epoch - steps) > 1:  # it counts something else, such as epochs or batches
        raise Unknown
    return scheduler.total_steps, "the scheduler"


def _loops() -> Iterator[_Loop]:
    """The user's around the step, from the outermost in."""
    for frame in reversed(origins.stack()):
        nest = (_Loop(frame, node) for node in loops.around(frame.f_code.co_filename, frame.f_lineno))
        yield from (loop for loop in nest if not loop.is_of_phases())


def _gap(node: Any, frame: FrameType) -> int | None:
    """Between the sides of a comparison of two whole numbers."""
    with contextlib.suppress(Exception):
        left, right = (loops.value(each, frame) for each in (node.left, *node.comparators))
        is_cyclic = any(isinstance(each, ast.Mod) for each in ast.walk(node))
        if not is_cyclic and all(isinstance(each, int | float) and each == int(each) for each in (left, right)):
            return int(left - right)
    return None


def _is_of_options(test: Any, frame: FrameType) -> bool:
    """It reads the script's options alone, as `args.limit > 0` does."""
    names = [each for each in ast.walk(test) if isinstance(each, ast.Name) and each.id not in _OPTIONS]
    return all(isinstance(loops.value(each, frame), argparse.Namespace) for each in names)


def _position(nest: list[_Loop]) -> float:
    """In turns of the innermost loop."""
    position = 0
    for loop in nest:
        position = position * len(loop.items()) + (loop.at() or 0)
    return position
