"""One step under torch's profiler, with a mark at each change of the user's line or of the module.

It shows which lines build the autograd graph, and whose each kernel is. The step itself is slower than a real one.
"""

import bisect
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Generator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C._profiler import RecordScope, _RecordFunctionFast
from torch.autograd import _get_sequence_nr as _nodes_made
from torch.autograd.profiler import profile

from scalesweep.trainables.live.run import Run
from scalesweep.trainables.probes.kernels import is_compute, is_on_card
from scalesweep.trainables.probes.stacks import part_of
from scalesweep.trainables.training import origins
from scalesweep.trainables.vocabulary.parts import EXPECTED, Part

Line = tuple[str, int]
_MARK, _BACKWARD = "scalesweep.mark", "autograd::engine::evaluate_function: "
_MOST_MARKS, _MOST_SECONDS = 10_000, 0.7  # of tracing
_LOOP = 32  # runs of one line for each backward pass
_CALL = torch.nn.Module._call_impl.__code__


class _Mark(NamedTuple):
    line: Line | None
    module: str | None
    nodes: int  # in the autograd graph so far


_NOWHERE = _Mark(None, None, 0)


class OperatorsOnly(profile):
    """It records no named range. Gloo ends each exchange's range on a thread of its own, and if the profiler has
    stopped by then, that writes to freed memory."""

    def _start_trace(self) -> None:
        scopes = {RecordScope.FUNCTION, RecordScope.BACKWARD_FUNCTION}
        torch.autograd._enable_profiler(self.config(), self.kineto_activities, scopes)  # type: ignore[call-arg]


def module_names(run: Run) -> dict[int, str]:
    """By id. A model's own name for a module goes before the bare class of one that the script also calls."""
    return {
        id(module): f"{type(model.inner).__name__}.{name}".rstrip(".")
        for model in sorted(run.models.all, key=lambda model: len(list(model.inner.modules())))
        for name, module in model.inner.named_modules()
    }


class Anatomy:
    def __init__(self, run: Run) -> None:
        self.is_traced = False  # every line was seen
        self.parts: dict[Line, Part] = {}  # of the lines that do expected work, or loop over it
        self.kernels: defaultdict[tuple[Line | None, Part, str | None, str], float] = defaultdict(float)  # ms
        self.forward: defaultdict[Line | None, float] = defaultdict(float)  # ms of the device's time, by line
        # The same in the backward pass, by the line and the module that built the node, and by the node's name.
        self.backward: defaultdict[tuple[Line | None, str | None, str], float] = defaultdict(float)
        self.spans: list[tuple[str, str, float, float]] = []  # lane, name, and the start and length in ms
        self._run, self._deadline = run, 0.0
        self._marks: list[_Mark] = []
        self._line: Line | None = None
        self._modules: list[str | None] = [None]
        self._runs: Counter[tuple[Line, str | None]] = Counter()
        self._callees: defaultdict[Line | None, set[int]] = defaultdict(set)
        self._names = module_names(run)

    def take(self) -> Generator[None, None, None]:
        run, clock = self._run, self._run.clock
        if torch.autograd._profiler_enabled():  # the script's own
            yield
            return
        clock.wait(clock.mark())
        with OperatorsOnly(use_device="cuda" if clock.device.type == "cuda" else None, use_kineto=True) as profiled:
            if sys.gettrace() is None and not run.counting.is_compiled:  # the compiler would trace the tracer
                self._trace()
            yield
            if self._marks:
                sys.settrace(None)
                self._mark(force=True)
            clock.wait(clock.mark())
        assert profiled.kineto_results
        self._find_parts()
        self._read(sorted(profiled.kineto_results.events(), key=lambda event: event.start_ns()))

    def _trace(self) -> None:
        self.is_traced, self._deadline = True, time.monotonic() + _MOST_SECONDS
        for frame in origins.stack():
            frame.f_trace = self._in_users
        self._mark(force=True)
        sys.settrace(self._on_call)

    def _mark(self, force: bool = False) -> None:
        if not force and sys.gettrace() != self._on_call:  # frames keep their tracer, and a later probe wakes it
            return
        if force or self._marks[-1][:2] != (self._line, self._modules[-1]):
            self._marks.append(_Mark(self._line, self._modules[-1], _nodes_made()))
            with _RecordFunctionFast(_MARK):
                pass
        if len(self._marks) > _MOST_MARKS or time.monotonic() > self._deadline:
            self._line, self._modules, self.is_traced = None, [None], False
            if sys.gettrace():
                sys.settrace(None)
                self._mark(force=True)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        file = frame.f_code.co_filename
        if origins.owner(file) is None:
            return self._in_users
        if self._line and (part := part_of(file, frame.f_code.co_name)) in EXPECTED:
            self.parts.setdefault(self._line, part)
        if frame.f_code is not _CALL:
            return None
        module, frame.f_trace_lines = frame.f_locals["self"], False
        self._callees[self._line].add(id(module))
        self._modules.append(self._names.get(id(module), type(module).__name__))
        self._mark()
        return self._in_module

    def _in_module(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._modules.pop()
            self._mark()
        return self._in_module

    def _in_users(self, frame: FrameType | None, event: str, _: Any) -> Any:
        if event == "return" and frame:
            frame = frame.f_back
            while frame and origins.owner(frame.f_code.co_filename):
                frame = frame.f_back
        self._line = (frame.f_code.co_filename, frame.f_lineno) if frame else None
        if event == "line" and self._line:
            self._runs[self._line, self._modules[-1]] += 1
        self._mark()
        return self._in_users

    def _find_parts(self) -> None:
        marks = zip(self._marks, self._marks[1:], strict=False)
        building = {mark.line for mark, after in marks if mark.line and after.nodes > mark.nodes}
        self.parts = dict.fromkeys(building, Part.FORWARD) | self.parts
        for (line, _), runs in self._runs.items():
            is_stack_of_layers = 4 * len(self._callees[line]) > runs
            if line in building and runs >= _LOOP * self._run.steps.last_backwards and not is_stack_of_layers:
                self.parts[line] = Part.LOOP

    def _read(self, events: list[Any]) -> None:
        on_host = [event for event in events if event.device_type() == torch.autograd.DeviceType.CPU]
        times = [event.start_ns() for event in on_host if event.name() == _MARK][: len(self._marks)]
        began = events[0].start_ns() if events else 0

        def span(lane: str, name: str, start: int, length: int) -> None:
            self.spans.append((lane, name, (start - began) / 1e6, length / 1e6))

        for mark, start, end in zip(self._marks, times, times[1:], strict=False):
            if mark.line:
                span("line", f"{origins.shown(mark.line[0], self._run.job.folder)}:{mark.line[1]}", start, end - start)
        operators, reached = [], 0
        for event in on_host:
            if event.start_ns() >= reached and event.name().startswith(("aten::", "c10d::", _BACKWARD)):
                operators.append(event)
                reached = event.start_ns() + event.duration_ns()
                span("operator", event.name().removeprefix(_BACKWARD), event.start_ns(), event.duration_ns())
        builders = self._builders(operators)
        for operator in operators if self._run.clock.device.type == "cpu" else ():
            self._charge(operator, self._mark_at(times, operator.start_ns()), builders, operator.duration_ns())
        launches = {event.correlation_id(): event.start_ns() for event in on_host if event.name().startswith("cu")}
        starts = [event.start_ns() for event in operators]
        for event in events:
            if is_on_card(event):
                span("card", event.name(), event.start_ns(), event.duration_ns())
            if is_compute(event, self._run.clock.device):
                launch = launches.get(event.correlation_id(), 0)
                operator = operators[at - 1] if (at := bisect.bisect(starts, launch)) else None
                if operator and launch > operator.start_ns() + operator.duration_ns():
                    operator = None
                mark = self._mark_at(times, launch)
                self.kernels[self._whose(event, operator, mark, builders)] += event.duration_ns() / 1e6
                if operator:
                    self._charge(operator, mark, builders, event.duration_ns())

    def _mark_at(self, times: list[int], moment: int) -> _Mark:
        return self._marks[at - 1] if (at := bisect.bisect(times, moment)) else _NOWHERE

    def _builders(self, operators: list[Any]) -> dict[int, _Mark]:
        """Where each backward operator's node was built, by its start. Adding a gradient goes with the node before."""
        found, mark = {}, _NOWHERE
        for operator in (each for each in operators if each.name().startswith(_BACKWARD)):
            if not operator.name().endswith("AccumulateGrad"):
                at = bisect.bisect(self._marks, operator.sequence_nr(), key=lambda each: each.nodes)
                mark = self._marks[at - 1] if at else _NOWHERE
            found[operator.start_ns()] = mark
        return found

    def _charge(self, operator: Any, mark: _Mark, builders: dict[int, _Mark], nanoseconds: int) -> None:
        if built := builders.get(operator.start_ns()):
            self.backward[built.line, built.module, operator.name().removeprefix(_BACKWARD)] += nanoseconds / 1e6
        else:
            self.forward[mark.line] += nanoseconds / 1e6

    def _whose(
        self, kernel: Any, operator: Any, mark: _Mark, builders: dict[int, _Mark]
    ) -> tuple[Line | None, Part, str | None, str]:
        name = (operator or kernel).name()
        if name.startswith(_BACKWARD):
            return mark.line, Part.BACKWARD, builders[operator.start_ns()].module, name.removeprefix(_BACKWARD)
        return mark.line, self.parts.get(mark.line, Part.OTHER) if mark.line else Part.OTHER, mark.module, name[:100]
