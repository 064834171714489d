"""Which statements validate. Their samples are no part of the step, though they may run the same dataset and model."""

import ast
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.live import loops
from scalesweep.trainables.live.iterations import Iteration, Iterations
from scalesweep.trainables.probes.sampler import Frame, Stack
from scalesweep.trainables.training.origins import OURS, owner, syntax

_CALLS = 8  # of the training's passes, whose stacks are noted


class _Region(NamedTuple):
    file: str
    function: str
    lines: range


class Validating:
    def __init__(self, iterations: Iterations) -> None:
        self._iterations = iterations
        self._training: list[Stack] = []
        self._regions: set[_Region] = set()

    def note_training(self) -> None:
        if len(self._training) < _CALLS:
            self._training.append(_here())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Only what the timing also takes for validation counts."""
        iterations, plain, turns = self._iterations, self._iterations.note, []

        def note(what: Iteration | str) -> None:
            plain(what)
            turns.append((iterations.activities[-1], _here()))

        with Patches() as patches:
            patches.set(iterations, "note", note)
            yield
        began = {id(pause.begin) for pause in iterations.pauses if pause.kind == "validation"}
        fetches = {stack for turn, stack in turns if isinstance(turn.what, Iteration) and turn.what.training}
        stacks = {stack for turn, stack in turns if id(turn.mark) in began}
        self._regions = {region for stack in stacks if (region := _region(stack, [*self._training, *fetches]))}

    def holds(self, stack: Stack) -> bool:
        return any(
            frame.line in region.lines and (frame.file, frame.name) == (region.file, region.function)
            for region in self._regions
            for frame in stack
        )


def _here() -> Stack:
    named = [Frame(each.f_code.co_filename, each.f_lineno, each.f_code.co_name) for each in loops.frames()]
    return tuple(frame for frame in named if owner(frame.file) not in (OURS, "torch"))


def _region(stack: Stack, training: list[Stack]) -> _Region | None:
    """The outermost statement of a validation's stack that the training's stacks do not pass through."""
    for depth, frame in enumerate(stack):
        training = [each for each in training if depth < len(each)]
        beside = [each[depth] for each in training]
        busy = {other.line for other in beside if (other.file, other.function) == (frame.file, frame.function)}
        if lines := _apart(syntax(frame.file), frame.line, busy):
            return _Region(frame.file, frame.name, lines)
        training = [each for each in training if each[depth] == frame]
    return None


def _apart(node: ast.AST, line: int, training: set[int]) -> range | None:
    """After the training's own loop, the rest of the block goes with it: that works out the validation's figures."""
    for _, block in ast.iter_fields(node):
        statements = [each for each in block if hasattr(each, "lineno")] if isinstance(block, list) else []
        for at, statement in enumerate(statements):
            if line not in _lines(statement):
                continue
            if not training.isdisjoint(_lines(statement)):
                return _apart(statement, line, training)
            loops = [each for each in statements[:at] if isinstance(each, ast.For | ast.While)]
            is_after = any(training.issubset(_lines(loop)) for loop in loops)
            return range(statement.lineno, _lines(statements[-1] if is_after else statement).stop)
    return None


def _lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)
