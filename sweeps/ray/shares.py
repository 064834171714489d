"""Where each node of a training sits among the others."""

from collections.abc import Sequence
from dataclasses import replace

import ray

from scalesweep.trainables.process import cards, host
from scalesweep.trainables.vocabulary.job import NodeShare


def take(count: int) -> NodeShare:
    """Called in an actor, for so many of its GPUs."""
    address, chosen = ray.util.get_node_ip_address(), cards.choose(list(map(str, ray.get_gpu_ids())), count)
    return NodeShare(cards=chosen, address=address, master=address, port=host.free_port())


def joined(shares: Sequence[NodeShare]) -> list[NodeShare]:
    """They meet at the first."""
    if len(shares) == 1:
        return [replace(shares[0], address="127.0.0.1", master="127.0.0.1")]
    meeting = {"nodes": len(shares), "master": shares[0].master, "port": shares[0].port}
    return [replace(node_share, node=index, **meeting) for index, node_share in enumerate(shares)]  # type: ignore[arg-type]
