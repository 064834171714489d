"""One rank of `scalesweep links`: it times all-reduce within each node, over all nodes, and between pairs."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from scalesweep.trainables.process import host

_MIB = 2**20
_REPEATS = {4096: 40, _MIB: 20, 4 * _MIB: 10, 25 * _MIB: 7, 100 * _MIB: 3}  # by bytes
_PAIR_BYTES, _ALL_PAIRS = 25 * _MIB, 8


def _pairs(ranks: Sequence[int]) -> list[tuple[int, ...]]:
    """Of many, only neighbours in a ring: a slow member still shows."""
    return list(
        itertools.combinations(ranks, 2) if len(ranks) <= _ALL_PAIRS else itertools.pairwise([*ranks, ranks[0]])
    )


def measure(rank: int, nodes: list[list[int]], device_type: str, address: str, meeting: str) -> dict[str, Any]:
    """`nodes` holds the ranks of each. A group's timings come from its first rank."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if interface := host.interface(address):
            os.environ.setdefault(name, interface)
    torch.set_num_threads(1)
    everyone, device = list(itertools.chain(*nodes)), torch.device(device_type)
    timeout, backend = timedelta(minutes=5), "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group("gloo", f"tcp://{meeting}", timeout, len(everyone), rank)

    def timed(action: Callable[[], Any], repeats: int) -> tuple[float, float]:
        """The mean seconds of the middle one of three runs, and the cores that it kept busy."""
        runs = []
        for count in (1, repeats, repeats, repeats):
            began, computing = time.perf_counter(), time.process_time()
            for _ in range(count):
                action()
            if device_type == "cuda":
                torch.cuda.synchronize()
            seconds = time.perf_counter() - began
            runs.append((seconds / count, (time.process_time() - computing) / seconds))
        return sorted(runs[1:])[1]

    def exchange(members: Sequence[int], repeats: dict[int, int]) -> dict[int, tuple[float, float]] | None:
        group: Any = dist.new_group(list(members), timeout, backend)
        found = {}
        for size, count in repeats.items() if rank in members else ():
            tensor = torch.zeros(size // 4, device=device)
            found[size] = timed(lambda: dist.all_reduce(tensor, group=group), count)  # noqa: B023
        if rank in members:
            dist.destroy_process_group(group)
        dist.barrier()
        return found if rank == min(members) else None

    groups = [ranks for ranks in nodes if len(ranks) > 1] + ([everyone] if len(nodes) > 1 else [])
    pairs = [pair for ranks in (*nodes, [ranks[0] for ranks in nodes]) for pair in _pairs(ranks)]
    found: dict[str, Any] = {
        "groups": [(members, exchange(members, _REPEATS)) for members in groups],
        "pairs": [(members, exchange(members, {_PAIR_BYTES: 3})) for members in pairs],
    }
    source, target = torch.ones(2, 25 * _MIB, device=device)
    found["copy_bytes_per_s"] = source.nbytes / timed(lambda: target.copy_(source), 2)[0]
    found["slowdown"] = _slowdown(rank) if device_type == "cpu" else None
    dist.destroy_process_group()
    return found


def _slowdown(rank: int) -> float:
    """How much longer the same arithmetic takes on all CPU ranks, in step, than on one. Cores share much."""
    square, alone, together = torch.rand(512, 512), 0.0, 0.0

    def seconds(in_step: bool) -> float:
        began = time.perf_counter()
        for _ in range(3):
            for _ in range(10):
                (square @ square).tanh()
            if in_step:
                dist.barrier()
        return time.perf_counter() - began

    for _ in range(15):  # in turns, since a host's speed drifts
        alone += seconds(False) if rank == 0 else 1
        dist.barrier()
        together += seconds(True)
    return max(1, together / alone)
