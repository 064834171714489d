"""Takes most hooks out while short steps are all alike: one batch, one model, one backward pass.

After a few milliseconds of other work each Python call misses the caches, and all the hooks together cost 3% of such a
step. Any break in the pattern puts them back, as does every 64th step, to see that it still holds.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from scalesweep.trainables.timing.recorder import Next, Recorder

if TYPE_CHECKING:
    from scalesweep.trainables.attach.run import Run

_SHORT_SECONDS = 0.02
_ALIKE, _LENGTH = 12, 64  # steps before a first cruise, and in one


class Cruise:
    def __init__(self, run: Run, obey: Callable[[Next], None]) -> None:
        self._run, self._obey = run, obey
        self._alike, self._since = 0, monotonic()
        self._is_possible, self._has_cruised = True, False
        self._end: Callable[[], None] | None = None

    def consider(self, recorder: Recorder, tokens: int) -> None:
        """Called after each step that was watched in full."""
        run, passes = self._run, self._run.passes
        if not self._is_possible:
            return
        if run.ledger.mishaps:
            self._give_up(recorder)
        elif tokens or run.ledger.by_inputs or run.steps.last_backwards != 1 or run.ledger.last_batches != 1:
            self._alike, self._since = 0, monotonic()
            if self._has_cruised and run.steps.last_backwards > 1:
                self._give_up(recorder)
        elif (alike := self._alike + 1) < _ALIKE:
            self._alike = alike
        elif not self._has_cruised and monotonic() - self._since > _ALIKE * _SHORT_SECONDS:
            self._alike, self._since = 0, monotonic()
        elif len(passes.training) == len(run.models.all) == len(run.ledger.called) == len(run.steps.stepped) == 1:
            self._begin(recorder)

    def _give_up(self, recorder: Recorder) -> None:
        """The steps so far may have hidden the same, so the window begins anew."""
        self._is_possible = False
        if self._has_cruised:
            recorder.disturb()

    def _begin(self, recorder: Recorder) -> None:
        run, passes, steps = self._run, self._run.passes, self._run.steps
        (training,), (lead,) = passes.training, steps.stepped
        tap: Any = training.iterator and training.iterator()
        if tap is None or passes.stretches:
            return
        unspent, note, last = training.unspent, recorder.step, passes.steps + _LENGTH
        expected = len(unspent) + 1  # some frameworks read ahead

        def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if optimizer is lead and len(unspent) == expected:
                steps.calls += 1
                passes.steps += 1
                verdict = note(unspent.pop(0), 0, passes.wait, False, False)
                passes.wait = 0.0
                if verdict or passes.steps == last:
                    self.end()
                    if verdict:
                        self._obey(verdict)
                return
            if optimizer is not lead or not training.is_over():
                self._give_up(recorder)
                del unspent[:-expected]
            steps.after_step(optimizer, args, kwargs)

        def end() -> None:
            steps.put_back()
            run.models.put_back()
            if hurried := training.iterator and training.iterator():
                hurried.hurry(0)
            steps.may_have_missed = len(unspent) >= expected or training.is_over()

        self._has_cruised, self._end = True, end
        steps.take_out(after_step)
        run.models.take_out()
        tap.hurry(_LENGTH)

    def end(self) -> None:
        if end := self._end:
            self._end = None
            end()
