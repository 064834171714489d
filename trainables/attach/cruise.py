"""Takes most hooks out while short steps are all alike: one batch, one model, one backward pass.

After a few milliseconds of other work each object that a hook touches has left the caches, and all the hooks together
cost 3% of such a step. A cruising step only notes the time, and the books are kept for many steps at once. Any break in
the pattern puts the hooks back, as does every 128th step, to see that it still holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from operator import sub
from time import monotonic
from typing import TYPE_CHECKING, Any

from scalesweep.trainables.attach.patching import Function
from scalesweep.trainables.timing.recorder import Next, Recorder

if TYPE_CHECKING:
    from scalesweep.trainables.attach.run import Run

_SHORT_SECONDS = 0.02
_ALIKE, _LENGTH = 12, 128  # steps before a first cruise, and in one


class Cruise:
    _recorder: Recorder  # these two, from the first cruise on
    _sizes: Iterator[int]  # of the batches to come

    def __init__(self, run: Run, obey: Callable[[Next], None]) -> None:
        self._run, self._obey = run, obey
        self._alike, self._since = 0, monotonic()
        self._is_possible, self._has_cruised, self._is_on = True, False, False
        self._fetches: list[float] = []  # the time before and after each
        self._ahead = 0  # batches that the script has read beforehand, as some frameworks do

    def consider(self, recorder: Recorder, tokens: int) -> None:
        """Called after each step that was watched in full."""
        run, passes, self._recorder = self._run, self._run.passes, recorder
        if not self._is_possible:
            return
        if run.ledger.mishaps:
            self._give_up()
        elif tokens or run.ledger.by_inputs or run.steps.last_backwards != 1 or run.ledger.last_batches != 1:
            self._alike, self._since = 0, monotonic()
            if self._has_cruised and run.steps.last_backwards > 1:
                self._give_up()
        elif (alike := self._alike + 1) < _ALIKE:
            self._alike = alike
        elif not self._has_cruised and monotonic() - self._since > _ALIKE * _SHORT_SECONDS:
            self._alike, self._since = 0, monotonic()
        elif len(passes.training) == len(run.models.all) == len(run.ledger.called) == len(run.steps.stepped) == 1:
            self._begin()

    def _give_up(self) -> None:
        """The steps so far may have hidden the same, so the window begins anew."""
        self._is_possible = False
        if self._has_cruised:
            self._recorder.disturb()

    def _begin(self) -> None:
        run = self._run
        self._pass, tap = run.passes.training[0], run.passes.training[0].tap()
        if tap is None or run.passes.stretches or not (sizes := tap.hurry(_LENGTH, self._fetches, self.end)):
            return
        self._sizes, self._ahead = sizes, len(self._pass.unspent)
        self._has_cruised = self._is_on = True
        run.steps.take_out(self._hook())
        run.models.take_out()

    def _hook(self) -> Function:
        (lead,), ends, due = self._run.steps.stepped, self._run.steps.cruised, self._recorder.unmarked()

        def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if optimizer is lead:
                ends.append(monotonic())
                if len(ends) == due:
                    self._mark()
            else:
                self.end()
                self._give_up()
                self._run.steps.after_step(optimizer, args, kwargs)

        return after_step

    def _catch_up(self, under_way: int) -> list[tuple[float, int, float]]:
        """The end, samples and wait of each step since the last call. So many fetches may belong to the next."""
        run, unspent, ends = self._run, self._pass.unspent, self._run.steps.cruised
        waits, count = list(map(sub, self._fetches[1::2], self._fetches[::2])), len(ends)
        if (tap := self._pass.tap()) is not None:
            tap.given += len(waits)
        unspent.extend(islice(self._sizes, len(waits)))
        done = list(zip(ends, unspent, waits, strict=False))
        run.steps.calls += count
        run.passes.steps += count
        del unspent[:count], ends[:], self._fetches[:]
        if 0 <= len(waits) - count <= under_way:
            run.passes.wait += sum(waits[count:])
        else:
            self._is_possible = False
            del unspent[: max(0, len(unspent) - self._ahead - under_way)]
        return done

    def _mark(self) -> None:
        done, verdict = self._catch_up(0), None
        self._recorder.passed(done[:-1])
        if self._is_possible:
            verdict = self._recorder.step(done[-1][1], 0, done[-1][2], False, False)
        if verdict or not self._is_possible:
            self.end()
        else:
            self._run.steps.take_out(self._hook())
        if verdict:
            self._obey(verdict)

    def end(self) -> None:
        if not self._is_on:
            return
        run, self._is_on = self._run, False
        self._recorder.passed(self._catch_up(1))
        if not self._is_possible:
            self._give_up()
        run.steps.put_back()
        run.models.put_back()
        if (tap := self._pass.tap()) is not None:
            tap.slow_down()
        run.steps.may_have_missed = len(self._pass.unspent) > self._ahead or self._pass.is_over()
