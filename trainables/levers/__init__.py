"""The axes at work. A lever is a file with its axis's name, which declares a `LEVER`.

Each is right by construction, or has a guard that checks its assumption before each use. A trial, a probe and
`apply` all put it in through `installed`.
"""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever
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


@contextlib.contextmanager
def installed(training: Training, settings: Mapping[str, Any]) -> Iterator[None]:
    """Afterwards the script behaves as it did before."""
    with Patches() as patches:
        for axis, lever in declared().items():
            if settings.get(axis) is not None:
                lever.install(training, settings[axis], patches)
        if training.models.needs_auditor():
            intermediates.watch(patches)
            if training.guarded:
                patches.enter_context(Auditor(training).auditing())
        yield
