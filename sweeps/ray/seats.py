"""Where each node of a training sits among the others."""

from collections.abc import Sequence
from dataclasses import replace

import ray

from scalesweep.trainables.job import Seat
from scalesweep.trainables.process import cards, host


def take(count: int) -> Seat:
    """Called in an actor, for so many of its GPUs."""
    address, chosen = ray.util.get_node_ip_address(), cards.choose(list(map(str, ray.get_gpu_ids())), count)
    return Seat(cards=chosen, address=address, master=address, port=host.free_port())


def joined(seats: Sequence[Seat]) -> list[Seat]:
    """They meet at the first."""
    if len(seats) == 1:
        return [replace(seats[0], address="127.0.0.1", master="127.0.0.1")]
    meeting = {"nodes": len(seats), "master": seats[0].master, "port": seats[0].port}
    return [replace(seat, node=index, **meeting) for index, seat in enumerate(seats)]  # type: ignore[arg-type]
