"""A rank's memory over time: on its card, or resident on the host for a CPU rank."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

GIB, MIB = 2**30, 2**20
_SETTLED_STEPS = 16  # until then any training may still be allocating


@dataclass(frozen=True)
class _Reading:
    step: int
    time: float
    peak: int  # since the reading before
    card: int
    host: int


class MemoryLog:
    def __init__(self, pid: int) -> None:
        self._process = Path(f"/proc/{pid}")
        self._readings: list[_Reading] = []

    def read(self, step: int, now: float, on_card: tuple[int, int] | None) -> None:
        """`on_card` is the peak since the reading before, and what is in use now."""
        status = (self._process / "status").read_text()
        host = {key: int(kib) * 1024 for key, kib in re.findall(r"(\w+):\s+(\d+) kB", status)}
        if "VmRSS" not in host:
            raise ProcessLookupError
        peak, card = on_card or (host.get("VmHWM", host["VmRSS"]), 0)
        if not on_card:
            with contextlib.suppress(OSError):
                (self._process / "clear_refs").write_text("5")  # resets VmHWM
        self._readings.append(_Reading(step, now, peak, card, host.get("RssAnon", host["VmRSS"])))

    def figures(self, start: int) -> dict[str, float | None]:
        """The peaks before and after step `start`, and the growth after it or else before."""
        split = next(i for i, reading in enumerate(self._readings) if reading.step >= start) + 1
        warm, steady = self._readings[:split], self._readings[split:] or self._readings[-1:]
        growth = _growth(steady) or _growth([reading for reading in warm if reading.step >= _SETTLED_STEPS])
        return {
            "warmup_peak_memory_gib": max(reading.peak for reading in warm) / GIB,
            "peak_memory_gib": max(reading.peak for reading in steady) / GIB,
            "memory_growth_mib_per_s": growth / MIB or None,
        }


def _growth(readings: list[_Reading]) -> float:
    times = np.array([reading.time for reading in readings])
    return max(_slope(times, np.array([getattr(each, place) for each in readings])) for place in ("card", "host"))


def _slope(times: np.ndarray, used: np.ndarray) -> float:
    """Bytes a second, if use rose by a real amount in each third of the time; an allocator settling does not."""
    if len(used) < 4:
        return 0.0
    rises = [part[-1] - part[0] for part in np.array_split(used, 3) if len(part) > 1]
    if min(rises) < MIB or np.mean(np.diff(used) > 0) < 0.8 or used[-1] - used[0] < max(16 * MIB, 0.1 * used[0]):
        return 0.0
    return float((used[-1] - used[0]) / (times[-1] - times[0]))
