"""The cores and memory that a trial may use, within any container's limits."""

import contextlib
import os
import re
from pathlib import Path


def read(path: str) -> str:
    """A file of the kernel's, or nothing where this kernel lacks it."""
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""


def cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    quota = read("/sys/fs/cgroup/cpu.max").split()
    if quota and quota[0].isdigit():
        return max(1, min(allowed, int(quota[0]) // int(quota[1])))
    return allowed


def memory() -> tuple[int, int]:
    """Bytes available, and bytes in all."""
    machine = {key: 1024 * int(kib) for key, kib in re.findall(r"^(Mem\w+): +(\d+)", read("/proc/meminfo"), re.M)}
    available, total = machine["MemAvailable"], machine["MemTotal"]
    limit = read("/sys/fs/cgroup/memory.max").strip()
    if limit.isdigit() and int(limit) < total:
        used = sum(map(int, re.findall(r"^(?:anon|shmem) (\d+)", read("/sys/fs/cgroup/memory.stat"), re.M)))
        return min(available, int(limit) - used), int(limit)
    return available, total


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SCALESWEEP_LOCAL_RANKS", "1"))
