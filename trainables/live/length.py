"""How many steps the script would take if it ran to its end: from its framework, its scheduler or its loops.

Where that is in any doubt, as under a `while` or a loop that a count may break off, there is no answer.
"""

import ast
import contextlib
import math
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from scalesweep.trainables.live.run import Run
from scalesweep.trainables.training import origins

_EARLY_STEP = 1  # reading the source takes time, which must fall in the warm-up
_PASSING = ("enumerate", "tqdm", "track", "progress_bar")  # they hand on the items of their first argument
_PURE = ("range", "trange", "len", "int", "min", "max", "size", "ceil")
_AROUND_A_STEP = (None, origins.OURS, origins.STANDARD, "torch", "accelerate")


class _Loop(NamedTuple):
    site: origins.Site
    items: Any
    at: int | None  # in a range, the index that it has reached


class _Unknown(Exception):
    pass


class Length:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._early: float | None = None
        self._rounds = 1  # of the loops around one that counts, which stand for epochs where no loader shows them
        run.after_step[_EARLY_STEP].append(self._note)

    def _note(self) -> None:
        with contextlib.suppress(Exception):
            self._early = _position(list(_loops()))

    def figures(self, epoch_steps: float | None) -> dict[str, Any]:
        for find in (
            _of_framework,
            lambda: _of_scheduler(self._run.iterations.steps),
            lambda: self._of_loops(epoch_steps),
        ):
            with contextlib.suppress(Exception):  # it reads the script's own objects, which may raise anything
                steps, source = find()
                if 0 < steps < math.inf:
                    found = {"run_steps": float(steps), "length_source": source}
                    return found | (
                        {"epoch_steps": steps / self._rounds} if self._rounds > 1 and not epoch_steps else {}
                    )
        return {}

    def _of_loops(self, epoch_steps: float | None) -> tuple[float, str]:
        *outer, inner = loops = list(_loops())
        file, line = origins.shown(loops[0].site.file, self._run.job.folder), loops[0].site.line
        current, rounds = self._run.iterations.current, math.prod(len(loop.items) for loop in outer)
        if any(loop.at is None for loop in outer):
            raise _Unknown
        if inner.at is not None and self._early is not None:
            steps = (self._run.iterations.steps - _EARLY_STEP) / (_position(loops) - self._early)
            self._rounds = rounds
            return round(rounds * len(inner.items) * steps), f"the loop at {file}:{line}"
        if current and epoch_steps and len(inner.items) == current.length:
            return round(rounds * epoch_steps), f"the loop at {file}:{line}"
        raise _Unknown


def _frames() -> list[FrameType]:
    """From the outermost in."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]


def _of_framework() -> tuple[float, str]:
    for frame in _frames():
        package, own = origins.owner(frame.f_code.co_filename), frame.f_locals.get("self")
        if package == "transformers" and hasattr(own, "state"):
            return own.state.max_steps, "the Trainer"  # type: ignore[union-attr]
        if package in ("lightning", "pytorch_lightning") and hasattr(type(own), "estimated_stepping_batches"):
            return own.estimated_stepping_batches, "the Trainer"  # type: ignore[union-attr]
    raise _Unknown


def _of_scheduler(steps: int) -> tuple[float, str]:
    """Only this one refuses to go beyond its length."""
    held = (value for frame in origins.stack() for value in list(frame.f_locals.values()))
    scheduler = next(each for each in held if type(each) is torch.optim.lr_scheduler.OneCycleLR)
    if abs(scheduler.last_epoch - steps) > 1:  # it counts something else, such as epochs or batches
        raise _Unknown
    return scheduler.total_steps, "the scheduler"


def _loops() -> Iterator[_Loop]:
    """Those around the step, from the outermost in."""
    has_looped = False
    for frame in _frames():
        file = frame.f_code.co_filename
        if has_looped and origins.owner(file) not in _AROUND_A_STEP:  # a library may have a loop of its own
            raise _Unknown
        for loop in _around(origins.syntax(file), frame.f_lineno) if origins.owner(file) is None else ():
            if isinstance(loop, ast.While) or _may_break(loop):
                raise _Unknown
            has_looped, names = True, frame.f_globals | dict(frame.f_locals)
            items = _value(loop.iter, names)
            items = getattr(items, "iterable", items)  # of a progress bar
            counter = loop.target.elts[-1] if isinstance(loop.target, ast.Tuple) else loop.target
            at = items.index(_value(counter, names)) if isinstance(items, range) else None
            yield _Loop(origins.Site(file, loop.lineno), items, at)


def _around(node: ast.AST, line: int) -> list[Any]:
    """The loops that hold a line, within its own function."""
    found: list[Any] = []
    while inner := next((each for each in ast.iter_child_nodes(node) if _holds(each, line)), None):
        found = [] if isinstance(inner, ast.FunctionDef | ast.Lambda) else found
        found += [inner] if isinstance(inner, ast.For | ast.While) else []
        node = inner
    return found


def _holds(node: Any, line: int) -> bool:
    return hasattr(node, "lineno") and bool(node.lineno <= line <= node.end_lineno)


def _may_break(loop: ast.AST) -> bool:
    """On a comparison, such as that of a count of steps. A mere switch, as for a dry run, is taken to be off."""
    for branch in (each for each in ast.walk(loop) if isinstance(each, ast.If)):
        leaves = any(isinstance(each, ast.Break | ast.Return) for each in (*branch.body, *branch.orelse))
        if leaves and any(isinstance(each, ast.Compare | ast.Call) for each in ast.walk(branch.test)):
            return True
    return False


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))


def _value(expression: Any, names: dict[str, Any]) -> Any:
    while isinstance(expression, ast.Call) and _called(expression) in _PASSING:
        expression = expression.args[0]
    if isinstance(expression, ast.Call) and _called(expression) == "trange":
        return range(*(_value(each, names) for each in expression.args))
    if any(isinstance(each, ast.Call) and _called(each) not in _PURE for each in ast.walk(expression)):
        raise _Unknown
    return eval(ast.unparse(expression), names)


def _position(loops: list[_Loop]) -> float:
    """In turns of the innermost loop."""
    position = 0
    for loop in loops:
        position = position * len(loop.items) + (loop.at or 0)
    return position
