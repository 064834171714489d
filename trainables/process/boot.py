"""The first thing that each process of a script does. The rest waits until the script imports torch."""

import io
import sys
from typing import Any

from scalesweep.trainables.hooks import renames, trackers
from scalesweep.trainables.hooks.patcher import Patches, after_import
from scalesweep.trainables.hooks.trail import Trail
from scalesweep.trainables.job import APPLY, Brief


def attach() -> None:
    brief = Brief.inherited()
    if brief.job.kind == APPLY:
        after_import("torch")(lambda _: _apply(brief))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # as on a terminal; the script is killed, and never flushes
    trail = Trail(brief)
    trail.note_program()
    if not brief.job.side_effects:
        trackers.silence(brief.mailbox)
        renames.patch()

    @after_import("torch")
    def watch(_: Any) -> None:
        from scalesweep.trainables.process.conductor import Conductor

        Conductor(brief).watch(trail)


def _apply(brief: Brief) -> None:
    patches = Patches()
    try:
        from scalesweep.trainables.process.applied import Applied

        Applied(brief, patches)
    except Exception as error:  # as under a torch that is too old. The training must not end for that
        patches.close()
        print(f"scalesweep: the recipe cannot be applied in this Python: {error!r}.", file=sys.stderr)
