"""The first thing that each process of a script does. The rest waits until the script imports torch."""

import io
import sys
from typing import Any

from scalesweep.trainables.attach import trackers
from scalesweep.trainables.attach.patching import after_import
from scalesweep.trainables.attach.trail import Trail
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

    @after_import("torch")
    def watch(_: Any) -> None:
        from scalesweep.trainables.attach.run import Run

        Run(brief).watch(trail)


def _apply(brief: Brief) -> None:
    from scalesweep.trainables.attach.applied import Applied

    Applied(brief).begin()
