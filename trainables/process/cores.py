"""Who used the trial's cores: its own processes, and all others, be they Ray's, ours or a neighbour's."""

import contextlib
import os
import time
from typing import Any, NamedTuple

import psutil

from scalesweep.trainables.timing.limits import read

_SAMPLE_SECONDS, _LASTING_SECONDS = 0.3, 2
_OTHERS, _FULL = 0.35, 0.8  # cores that others take, and the share of all cores in use, for a window to be disturbed
_NEEDED = 0.5  # of a core for each rank; a training that mostly sleeps is not held up


class _Sample(NamedTuple):
    time: float
    all_s: float
    own_s: float
    queued_s: float  # in which its processes wanted a core, and had none


def taken() -> float | None:
    """The cores that are in use before any trial, if they leave a training too little."""
    allowed = os.sched_getaffinity(0)
    used = (
        sum(each for core, each in enumerate(psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)) if core in allowed) / 100
    )
    return used if used > _OTHERS and used + 1 > _FULL * len(allowed) + _OTHERS else None


class CoreWatch:
    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._samples: list[_Sample] = []

    def sample(self, window_s: float) -> None:
        """Listing the processes takes the training's cores too, so it is done more rarely as the window grows."""
        if self._samples and time.monotonic() - self._samples[-1].time < max(_SAMPLE_SECONDS, window_s / 10):
            return
        own = queued = 0.0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                own += sum(process.cpu_times()[:4])  # with the children that it has reaped
                queued += sum(map(int, read(f"/proc/{process.pid}/schedstat").split()[1:2])) / 1e9
        times = [each for number, each in enumerate(psutil.cpu_times(percpu=True)) if number in self._cores]
        busy = sum(each.user + each.nice + each.system + each.steal for each in times)
        self._samples.append(_Sample(time.monotonic(), busy, own, queued))

    def is_disturbed(self, ranks: int) -> bool:
        """Whether it has been for some seconds now, and not only while a process started."""
        now = time.monotonic()
        return all(self.result((now - ago - _LASTING_SECONDS, now - ago), ranks)[1] for ago in (0, _LASTING_SECONDS))

    def result(self, window: tuple[float, float], ranks: int) -> tuple[dict[str, Any], list[str]]:
        inside = [sample for sample in self._samples if window[0] <= sample.time <= window[1]]
        if len(inside) < 2:
            return {}, []
        seconds, everyone, own, queued = (last - first for first, last in zip(inside[0], inside[-1], strict=True))
        own, others = max(0.0, own / seconds), max(0.0, (everyone - own) / seconds)
        needs_cores = own + max(0.0, queued / seconds) > _NEEDED * ranks
        is_disturbed = needs_cores and others > _OTHERS and own + others > _FULL * len(self._cores)
        return {"busy_cores": own / ranks, "other_cores": others}, ["disturbed"] if is_disturbed else []
