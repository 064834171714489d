"""The axes at work. A lever is a file with its axis's name, which declares a `LEVER`.

Each is right by construction, or has a guard that checks its assumption before each use. A trial, a probe and
`apply` all put it in through a `Switchboard`.
"""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Stage
from scalesweep.trainables.proof.audit import Auditor
from scalesweep.trainables.training import intermediates
from scalesweep.trainables.training.training import Training
from scalesweep.trainables.vocabulary.axes import AXES


def declared() -> dict[str, Lever]:
    """By axis, in the order in which they go in."""
    modules = {axis: f"{__name__}.{axis}" for axis in AXES}
    found = {
        axis: importlib.import_module(name).LEVER for axis, name in modules.items() if importlib.util.find_spec(name)
    }
    return dict(sorted(found.items(), key=lambda pair: pair[1].stage))


class Switchboard(contextlib.AbstractContextManager["Switchboard"]):
    """The levers that are in. One whose value stays is left alone, with all that it has read or compiled."""

    def __init__(self, training: Training) -> None:
        self._training, self._levers = training, declared()
        self._in: dict[str, tuple[Any, Patches]] = {}
        self._audit = Patches()

    def set(self, settings: Mapping[str, Any]) -> None:
        changed = [axis for axis in self._levers if settings.get(axis) != self._in.get(axis, (None,))[0]]
        if any(self._levers[axis].stage in (Stage.MODEL, Stage.EXCHANGE) for axis in changed):
            self._audit.close()  # it must lie around what they do to a backward pass
        for axis in reversed(changed):
            if axis in self._in:
                self._in.pop(axis)[1].close()
        for axis in changed:
            if settings.get(axis) is not None:
                self._in[axis] = settings[axis], (patches := Patches())
                self._levers[axis].install(self._training, settings[axis], patches)
        if self._training.models.needs_auditor():
            intermediates.watch(self._audit)
            if self._training.guarded:
                self._audit.enter_context(Auditor(self._training).auditing())

    def __exit__(self, *_: object) -> None:
        self._audit.close()
        while self._in:
            self._in.popitem()[1][1].close()


@contextlib.contextmanager
def installed(training: Training, settings: Mapping[str, Any]) -> Iterator[None]:
    """Afterwards the script behaves as it did before."""
    with Switchboard(training) as board:
        board.set(settings)
        yield
