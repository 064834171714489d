"""What this machine offers a trial."""

import itertools
import os
import platform
import re
import socket
from typing import Any

import psutil

from scalesweep.trainables.timing.limits import cores, read


def threads(ranks: int) -> int:
    """PyTorch's default, one per physical core, divided among the node's ranks."""
    return max(1, min(cores(), psutil.cpu_count(logical=False) or cores()) // ranks)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since boot."""
    return sum(map(int, re.findall(r"^oom_kill (\d+)", read("/proc/vmstat"), re.M)))


def interface(address: str) -> str | None:
    """The network interface that has this address."""
    if address.startswith("127."):
        return "lo"
    return next((name for name, own in psutil.net_if_addrs().items() if address in [a.address for a in own]), None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def describe() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", read("/proc/cpuinfo"), re.M)
    allowed = enumerate(sorted(os.sched_getaffinity(0)))
    runs = [[core for _, core in run] for _, run in itertools.groupby(allowed, lambda pair: pair[1] - pair[0])]
    return {
        "host": socket.gethostname(),
        "cpu": model[1] if model else platform.machine(),
        "cores": cores(),
        "affinity": ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs),
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
    }
