"""`scalesweep links`: runs a rank on each of the cluster's GPUs, and turns their timings into links."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, Literal

from scalesweep.analysis.scale.links import CROWDING, LAUNCH_S, Link, Links
from scalesweep.sweeps.ray import cluster
from scalesweep.trainables.vocabulary.errors import InputError, SweepError

_CPU_RANKS, _FREE_SECONDS, _SLOW = 4, 120, 1.5
Timings = dict[int, tuple[float, float]]  # by bytes: seconds, and busy cores


class _Rank:
    def place(self) -> tuple[str, int, str]:
        import ray

        from scalesweep.trainables.process import host

        return ray.util.get_node_ip_address(), host.free_port(), "".join(f" GPU {each}" for each in ray.get_gpu_ids())

    def measure(self, *arguments: Any) -> dict[str, Any]:
        from scalesweep.trainables.process import exchanges

        return exchanges.measure(*arguments)


def measure(address: str | None, device: str, say: Callable[[str], None]) -> Links:
    cluster.check_device(device)
    with cluster.connect(address, device) as connected:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        connected.shapes()
        on_gpus = device == "cuda" or (device == "auto" and any(shape.gpus for shape in connected.live.values()))
        sizes = {node: shape.gpus if on_gpus else min(shape.cpus, _CPU_RANKS) for node, shape in connected.live.items()}
        sizes, unit = {node: size for node, size in sizes.items() if size}, "GPUs" if on_gpus else "CPU ranks"
        if sum(sizes.values()) < 2:
            raise InputError(
                f"A link needs two {unit}, and the cluster has {sum(sizes.values())}. Give --address, or predict "
                "with a cited link, such as --links nvlink."
            )
        say(f"Timing all-reduce between {sum(sizes.values())} {unit} on {len(sizes)} node(s).")
        homes = [node for node, size in sizes.items() for _ in range(size)]
        remote: Any = ray.remote(num_cpus=int(not on_gpus), num_gpus=int(on_gpus))(_Rank)
        ranks = [
            remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(home, False)).remote() for home in homes
        ]
        nodes = [[rank for rank, home in enumerate(homes) if home == node] for node in sizes]
        kind: Literal["cuda", "cpu"] = "cuda" if on_gpus else "cpu"
        try:
            places = ray.get([rank.place.remote() for rank in ranks], timeout=_FREE_SECONDS)
            meeting = f"{places[0][0]}:{places[0][1]}"
            asked = [rank.measure.remote(at, nodes, kind, places[at][0], meeting) for at, rank in enumerate(ranks)]
            found = ray.get(asked)
        except ray.exceptions.GetTimeoutError:
            raise SweepError(f"Some of the cluster's {unit} are in use. Run this when nothing else does.") from None
        except ray.exceptions.RayError as error:
            last = str(error).strip().splitlines()[-1]
            raise SweepError(f"A rank failed: {last}. Check that the nodes can reach each other.") from None
        finally:
            for rank in ranks:
                ray.kill(rank)
        cores = min(connected.live[node].cpus for node in sizes)
    names = [f"{ip}{card or f' rank {at}'}" for at, (ip, _, card) in enumerate(places)]
    return Links(
        **_links(found, homes, kind),
        device=kind,
        gpus_per_node=min(sizes.values()),
        cores_per_node=cores or None,
        compute_doubt=0.12 if on_gpus else 0.2,
        copy_bytes_per_s=min(each["copy_bytes_per_s"] for each in found),
        slow_pairs=list(slow_pairs(_timings(found, "pairs"), homes, names)),
    )


def _timings(found: list[dict[str, Any]], what: str) -> dict[tuple[int, ...], Timings]:
    return {tuple(members): timings for each in found for members, timings in each[what] if timings}


def _place(members: tuple[int, ...], homes: list[str]) -> str:
    return "between" if len({homes[rank] for rank in members}) > 1 else "within"


def _links(found: list[dict[str, Any]], homes: list[str], device: str) -> dict[str, Any]:
    """The slowest node sets the pace."""
    links: dict[str, Link] = {}
    groups = sorted(_timings(found, "groups").items(), key=lambda group: max(group[1].values()))
    for members, timings in sorted(groups, key=lambda group: _place(group[0], homes) == "between"):
        smallest, *sizes = sorted(timings)
        gpus, nodes = len(members), len({homes[rank] for rank in members})
        hops, least_s = 2 * (gpus - 1), min(timings[smallest][0], timings[sizes[0]][0] / 2)
        latency_s, tree_s, waiting_s = least_s / hops, None, least_s
        if device == "cuda":  # NCCL sends so small a message through a tree
            inner_s = links["within"].latency_s if nodes > 1 and "within" in links else 0
            left_s = (least_s - LAUNCH_S) / 2 - (gpus / nodes - 1) * inner_s
            latency_s = tree_s = max(0, left_s) / (math.log2(nodes) or gpus - 1)
            waiting_s = LAUNCH_S + 2 * (nodes - 1) * tree_s + 2 * (gpus - nodes) * (inner_s if nodes > 1 else tree_s)
        moving_s = {size: max(timings[size][0] - waiting_s, timings[size][0] / 10) for size in sizes}
        links[_place(members, homes)] = Link(
            name="the measured link",
            latency_s=latency_s,
            tree_latency_s=tree_s,
            bytes_per_s={size: hops * size / gpus / seconds for size, seconds in moving_s.items()},
            doubt=1.3,
            busy_cores=timings[sizes[-1]][1] if device == "cpu" else 0,  # a GPU's rank only spins
            crowding=(found[0]["slowdown"] - 1) / math.log2(len(homes)) if device == "cpu" else CROWDING,
        )
    return links


def slow_pairs(pairs: dict[tuple[int, ...], Timings], homes: list[str], names: list[str]) -> Iterator[str]:
    for place in ("within", "between"):
        seconds = {pair: max(each.values())[0] for pair, each in pairs.items() if _place(pair, homes) == place}
        for (one, other), own in seconds.items():
            if own > _SLOW * (usual := statistics.median_low(seconds.values())):
                yield f"{names[one]} and {names[other]} take {own / usual:.1f} times as long as the usual pair."
