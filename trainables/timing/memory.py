"""A rank's memory over time: on its card, or resident on the host for a CPU rank."""

import contextlib
import re
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

GIB, MIB = 2**30, 2**20


@dataclass(frozen=True)
class _Reading:
    step: int
    time: float
    peak: int  # since the reading before
    card: int
    host: int


class MemoryLog:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._readings: list[_Reading] = []

    def read(self, step: int) -> None:
        host = {key: int(kib) * 1024 for key, kib in re.findall(r"(\w+):\s+(\d+) kB", _status())}
        peak, card = host.get("VmHWM", host["VmRSS"]), 0
        if self._device.type == "cuda":
            allocated = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
            peak, card = allocated["peak"], allocated["current"]
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        self._readings.append(_Reading(step, time.monotonic(), peak, card, host.get("RssAnon", host["VmRSS"])))

    def figures(self, start: int) -> dict[str, float | None]:
        """The peaks before and after step `start`, and the growth after it."""
        split = next(i for i, reading in enumerate(self._readings) if reading.step >= start) + 1
        warm, steady = self._readings[:split], self._readings[split:] or self._readings[-1:]
        times = np.array([reading.time for reading in steady])
        growth = max(_growth(times, np.array([getattr(r, place) for r in steady])) for place in ("card", "host"))
        return {
            "warmup_peak_memory_gib": max(reading.peak for reading in warm) / GIB,
            "peak_memory_gib": max(reading.peak for reading in steady) / GIB,
            "memory_growth_mib_per_s": growth / MIB or None,
        }


def _status() -> str:
    return Path("/proc/self/status").read_text()


def _growth(times: np.ndarray, used: np.ndarray) -> float:
    """Bytes a second, if use rose by a real amount in each third of the time; an allocator settling does not."""
    if len(used) < 4:
        return 0.0
    rises = [part[-1] - part[0] for part in np.array_split(used, 3) if len(part) > 1]
    if min(rises) < MIB or np.mean(np.diff(used) > 0) < 0.8 or used[-1] - used[0] < max(16 * MIB, 0.1 * used[0]):
        return 0.0
    return float((used[-1] - used[0]) / (times[-1] - times[0]))
