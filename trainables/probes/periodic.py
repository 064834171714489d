"""Finds the tests such as `step % 500 == 0` that a training makes, and has them come out as wanted.

A tracer moves the counter just before the test, and moves it back just after.
"""

import ast
import atexit
import contextlib
import dis
import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from scalesweep.trainables.live import loops
from scalesweep.trainables.probes.leaps import Leap
from scalesweep.trainables.training import origins

_NO_TRAINING_LOOP = (origins.OURS, origins.STANDARD, "torch", "numpy")


@dataclass(frozen=True)
class Test:
    site: origins.Site
    count: ast.expr
    period: ast.expr
    remainder: ast.expr

    def starts_again(self) -> bool:
        """Whether it counts the batches of one pass."""
        names = {each.id for each in ast.walk(self.count) if isinstance(each, ast.Name)}
        inner = [loop for loop in loops.around(self.site.file, self.site.line)[-1:] if isinstance(loop, ast.For)]
        targets = [loop.target.elts[0] for loop in inner if isinstance(loop.target, ast.Tuple)]
        return any(names == {getattr(each, "id", None)} for each in targets)


class Reading(NamedTuple):
    since: int  # the count, less the remainder that is asked for
    period: int


Readings = dict[Test, list[Reading]]
Outcomes = Mapping[Test, bool | None]  # one with None is only read


class Cycle(NamedTuple):
    """In turns, which are steps or epochs."""

    length: float
    ago: float  # since the test last held


def cycles(first: Readings, second: Readings) -> dict[Test, Cycle]:
    """Of the tests whose count rose from one turn to the next."""
    found = {}
    for test in first.keys() & second.keys():
        (before, *_), (now, *_), times = first[test], second[test], len(first[test])
        stride, rest = divmod(now.since - before.since, times)
        if stride > 0 and not rest and now.period == before.period and not now.since % math.gcd(stride, now.period):
            length = now.period / math.gcd(stride, now.period) / times
            found[test] = Cycle(length, now.since % now.period / stride / times)
    return found


@functools.cache
def _tests(file: str) -> dict[int, list[Test]]:
    """By line. A remainder that is used as a number, as in a ring buffer, is no test."""
    found = defaultdict(list)
    for node in ast.walk(origins.syntax(file)):
        remainder: ast.expr = ast.Constant(0)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            part, remainder = node.left, node.comparators[0]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            part = node.operand
        else:
            continue
        if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mod):
            found[part.lineno].append(Test(origins.Site(file, part.lineno), part.left, part.right, remainder))
    return dict(found)


@functools.cache
def _may_test(code: CodeType) -> bool:
    if origins.owner(code.co_filename) in _NO_TRAINING_LOOP:
        return False
    with contextlib.suppress(SyntaxError):  # a notebook's magic, or a file that has been edited since
        return any(step.argrepr == "%" for step in dis.get_instructions(code)) and bool(_tests(code.co_filename))
    return False


def _read(test: Test, frame: FrameType) -> Reading:
    count, period, remainder = (loops.value(each, frame) for each in (test.count, test.period, test.remainder))
    if not isinstance(count, int) or period != int(period) or not 0 <= remainder < period:
        raise loops.Unknown
    return Reading(int(count - remainder), int(period))


def _add(variable: Any, frame: FrameType, amount: int) -> None:
    moved = loops.value(variable, frame) + amount
    if isinstance(variable, ast.Attribute):
        setattr(loops.value(variable.value, frame), variable.attr, moved)
    else:
        (frame.f_locals if variable.id in frame.f_locals else frame.f_globals)[variable.id] = moved


def _variable(count: Any) -> Any:
    """One that is only added to the rest, as `at` in `epoch * length + at + 1`."""
    if isinstance(count, ast.BinOp) and isinstance(count.op, ast.Add | ast.Sub):
        return _variable(count.left) or (isinstance(count.op, ast.Add) and _variable(count.right))
    return isinstance(count, ast.Name | ast.Attribute) and count


class _Tracer:
    def __init__(self, outcomes: Outcomes | None, is_compiled: bool, leap: Leap | None) -> None:
        self.readings: Readings = defaultdict(list)
        self._leap = leap
        self._outcomes, self._reads_all = dict(outcomes or {}), outcomes is None  # each is brought about once
        self._moved: dict[FrameType, list[tuple[Any, int]]] = defaultdict(list)
        # Or the compiler would trace the tracer.
        self.trace: Callable[..., Any] = torch.compiler.disable(self._trace) if is_compiled else self._trace

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._leap and frame is self._leap.frame:
            self._leap = self._leap if self._leap.follow(event) else None
        elif not _may_test(frame.f_code):
            return None
        for variable, amount in self._moved.pop(frame, ()):
            _add(variable, frame, -amount)
        if not (self._reads_all or self._outcomes or self._moved or self._leap):
            sys.settrace(None)
            return None
        for test in _tests(frame.f_code.co_filename).get(frame.f_lineno, ()) if event == "line" else ():
            with contextlib.suppress(Exception):  # it reads the script's own objects, which may raise anything
                self._meet(test, frame)
        return self.trace

    def _meet(self, test: Test, frame: FrameType) -> None:
        if (reading := _read(test, frame)) not in self.readings[test]:
            self.readings[test].append(reading)
        if (outcome := self._outcomes.pop(test, None)) is not None:
            missing = -reading.since % reading.period
            amount = missing if outcome else int(not missing)
            _add(variable := _variable(test.count), frame, amount)
            self._moved[frame].append((variable, amount))


@contextlib.contextmanager
def traced(outcomes: Outcomes | None, is_compiled: bool, leap: Leap | None) -> Iterator[Readings]:
    """Tracing slows what is being timed, so it ends once the given tests have been met. With None it reads them all.

    Under a debugger or another tracer, no test is met.
    """
    tracer = _Tracer(outcomes, is_compiled, leap)
    with contextlib.ExitStack() as undo:
        if sys.gettrace() is None and (outcomes is None or outcomes or leap):
            for frame in (each for each in loops.frames() if _may_test(each.f_code) or (leap and each is leap.frame)):
                frame.f_trace = tracer.trace
                undo.callback(setattr, frame, "f_trace", None)
            atexit.register(sys.settrace, None)  # the script may end
            sys.settrace(tracer.trace)
            undo.callback(sys.settrace, None)
        yield tracer.readings


def untraced(call: Callable[..., Any], *args: Any) -> Any:
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return call(*args)
    finally:
        sys.settrace(tracer)
