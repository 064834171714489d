"""The training's other threads. One that holds Python's lock, or that the training waits for, can be the cause."""

import sys
import threading
import traceback
from collections import defaultdict

from scalesweep.trainables.probes.sampler import Samples, Stack
from scalesweep.trainables.training.origins import OURS, STANDARD, owner

_BLAMELESS = (OURS, STANDARD, "torch")


def exist() -> bool:
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    files = {frame.f_code.co_filename for top in others for frame, _ in traceback.walk_stack(top)}
    return any(owner(file) not in _BLAMELESS for file in files)


def charged(main: Samples, others: Samples, still: float) -> Samples:
    """The main thread's samples, with those in which it stood `still` given to the threads that were at work."""
    blamed: Samples = defaultdict(float)
    for stack, count in others.items():
        if culprit := _culprit(stack, main):
            blamed[culprit] += count
    working = sum(blamed.values())
    moved = min(still, working)
    if moved <= 0:
        return main
    waits = {stack: count for stack, count in main.items() if stack and stack[-1].file.endswith("/threading.py")}
    rest = {stack: count for stack, count in main.items() if stack not in waits}
    waited = min(moved, sum(waits.values()))
    kept = _less(waits, waited) | _less(rest, moved - waited)
    return kept | {stack: kept.get(stack, 0) + count for stack, count in _less(blamed, working - moved).items()}


def _culprit(stack: Stack, main: Samples) -> Stack | None:
    """A library's thread, such as TensorBoard's writer, works for the line that calls that library most."""
    owners = [owner(frame.file) for frame in stack if owner(frame.file) not in _BLAMELESS]
    if None in owners:
        return stack
    callers = [each for each in main if owners and any(f"/{owners[0]}/" in frame.file for frame in each)]
    return max(callers, key=main.__getitem__, default=None)


def _less(counts: Samples, taken: float) -> Samples:
    total = sum(counts.values())
    return {stack: count * (1 - taken / total) for stack, count in counts.items()}
