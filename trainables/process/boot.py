"""The first thing that each process of a script does. The rest waits until the script imports torch."""

import io
import sys
from typing import Any

from scalesweep.trainables.hooks import renames, trackers
from scalesweep.trainables.hooks.patcher import Patches, after_import
from scalesweep.trainables.hooks.trail import Trail
from scalesweep.trainables.vocabulary.job import APPLY, Job, RankSetup

_conductors: list[Any] = []  # this process's, once it has one


def attach() -> None:
    setup = RankSetup.inherited()
    if setup.job.kind == APPLY:
        after_import("torch")(lambda _: apply(setup.job, setup.mailbox, Patches()))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # as on a terminal; the script is killed, and never flushes
    trail = Trail(setup)
    trail.note_program()
    if not setup.job.side_effects:
        trackers.silence(setup.mailbox)
        renames.patch()

    @after_import("torch")
    def watch(_: Any) -> None:
        from scalesweep.trainables.process.conductor import Conductor

        _share_compilations()
        _conductors.append(conductor := Conductor(setup))
        conductor.watch(trail)


def adopt(settings: dict[str, Any]) -> None:
    """In a trial, for a script that applies a recipe by itself."""

    @after_import("torch")  # which makes the conductor
    def hand_over(_: Any) -> None:
        for conductor in _conductors:
            conductor.adopt(settings)


def apply(job: Job, mailbox: str | None, patches: Patches) -> Any:
    """Returns the `Applied`, or None."""
    try:
        from scalesweep.trainables.process.applied import Applied

        _share_compilations()
        return Applied(job, mailbox, patches)
    except Exception as error:  # as under a torch that is too old. The training must not end for that
        patches.close()
        print(f"scalesweep: the recipe cannot be applied in this Python: {error!r}.", file=sys.stderr)
        return None


def _share_compilations() -> None:
    """The compiler's cache keys name the first module that has `torch`. By the order of imports, that may be this."""
    if main := sys.modules.pop("__mp_main__", None):
        sys.modules["__mp_main__"] = main
