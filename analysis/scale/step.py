"""A data-parallel step on several GPUs, from the same step on one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from scalesweep.analysis.scale.links import Links

_BACKWARD, _LAST_BUCKET = 2 / 3, 0.05  # of a pass and of the gradients, where the buckets were not measured
_NORM_BYTES = 4096


@dataclass(frozen=True)
class Step:
    """On one GPU. Times are in seconds."""

    ready: float  # on batches that are at hand
    buckets: tuple[tuple[float, float], ...]  # bytes, and how long before the backward pass's end they are ready
    serial_input: float = 0  # loading in the training's own process
    loader: float = 0  # the period of the workers, with cores to spare
    core_seconds: float = 0  # that all of its processes use
    norm_exchanges: int = 0  # SyncBatchNorm's, which nothing hides


class Estimate(NamedTuple):
    seconds: float
    low: float
    high: float
    limit: str


def usual_buckets(size: float, pass_s: float) -> tuple[tuple[float, float], ...]:
    return ((1 - _LAST_BUCKET) * size, _BACKWARD * pass_s), (_LAST_BUCKET * size, 0)


def parts(step: Step, links: Links, gpus: int, nodes: int, cores: float, slower: float = 1) -> dict[str, float]:
    """What the step's seconds go to. `cores` are a node's, and `slower` stretches every exchange."""
    exposed = copying = exchanging = 0.0
    crowded = 1.0
    if gpus > 1:
        link, total = links.link(nodes), sum(size for size, _ in step.buckets)
        working = min(1, step.core_seconds / step.ready) if links.device == "cpu" and step.core_seconds else 1
        crowded += working * link.crowding * math.log2(gpus)  # each step waits for its slowest rank
        free_at = -math.inf  # the link, counted from the end of the backward pass
        for size, lead in step.buckets:
            seconds = slower * links.seconds(size, gpus, nodes, total)
            free_at = max(free_at, -lead * crowded) + seconds
            exchanging += seconds * link.busy_cores
        copying = 2 * total / (links.copy_bytes_per_s or math.inf)  # into the buckets, and back
        exposed = max(0, free_at) + step.norm_exchanges * slower * links.seconds(_NORM_BYTES, gpus, nodes, total)
    found = {"compute": step.ready * crowded, "communication": exposed + copying, "input": step.serial_input}
    found["input"] += max(0, step.loader - sum(found.values()))
    ranks = gpus / nodes
    if ranks > 1:
        slowed = step.ready * (crowded - 1) if links.device == "cpu" else 0
        demand = ranks * (step.core_seconds + slowed + exchanging + copying) / cores
        starved = "input" if step.loader > step.ready / 2 else "cores"
        found[starved] = found.get(starved, 0) + max(0, demand - sum(found.values()))
    return found


def estimate(step: Step, links: Links, gpus: int, nodes: int, cores: float = math.inf) -> Estimate:
    """The interval is meant to hold 90% of steps. Doubts of the link and of the ranks' pace are independent."""
    shares = parts(step, links, gpus, nodes, cores)
    seconds, limit = sum(shares.values()), max(shares, key=shares.__getitem__)
    if gpus == 1:
        return Estimate(seconds, seconds, seconds, limit)
    doubt = links.link(nodes).doubt
    fast, slow = (sum(parts(step, links, gpus, nodes, cores, slower).values()) for slower in (1 / doubt, doubt))
    pace = links.compute_doubt * (seconds - shares["communication"])
    low = max(seconds - math.hypot(pace, seconds - fast), 0.98 * min(step.ready, seconds))
    return Estimate(seconds, low, seconds + math.hypot(pace, slow - seconds), limit)
