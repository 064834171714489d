"""Which nodes can hold a point, and which of them are free. Ray would leave a trial that fits nowhere pending."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scalesweep.trainables.vocabulary.axes import Settings
from scalesweep.trainables.vocabulary.errors import suggest

ACCELERATOR = "accelerator_type:"
_RANKS_PER_CORE = 4


@dataclass(frozen=True, order=True)
class Shape:
    """A kind of node."""

    gpus: int
    cpus: int
    accelerator: str = ""
    card: str = ""  # its full name and memory

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> "Shape":
        kind = next((name.removeprefix(ACCELERATOR) for name in resources if name.startswith(ACCELERATOR)), "")
        return cls(int(resources.get("GPU", 0)), int(resources.get("CPU", 0)), kind)


@dataclass(frozen=True)
class Placement:
    shapes: tuple[Shape, ...]  # one for each node
    bundles: tuple[Mapping[str, float], ...]  # what to reserve on each


class Nodes:
    def __init__(self, counts: Mapping[Shape, int], device: str, pack: bool, most: int | None = None) -> None:
        """`counts` includes the nodes that an autoscaler may add. At `most` so many are used at a time."""
        self.device, self._pack, self._most = device, pack, most or math.inf
        self._busy: Counter[Shape] = Counter()
        self._taken = 0  # nodes; one that is packed counts for each trial, since Ray may as well spread them
        self._cards: dict[str, str] = {}  # by accelerator
        self.update(counts)
        sizes: Counter[str] = Counter()
        for shape, count in sorted(self._counts.items(), reverse=True):
            sizes[shape.accelerator] += count * self._size(shape)
        self.accelerators = [name for name, _ in sizes.most_common()]
        # Cards are never pooled, so a point that names none gets the kind that the cluster has most of.
        self.usual = self.accelerators[0] if device == "cuda" and sizes else None

    def update(self, counts: Mapping[Shape, int]) -> None:
        """Of cards that Ray gives one type, only the most plentiful kind at the start is used."""
        held: Counter[tuple[str, str]] = Counter()
        for shape, count in sorted(counts.items(), reverse=True):
            held[shape.accelerator, shape.card] += count * shape.gpus
        for (accelerator, card), _ in held.most_common():
            if card and self.device == "cuda":
                self._cards.setdefault(accelerator, card)
        self.unused = {card for accelerator, card in held if card and self._cards.get(accelerator, card) != card}
        usable = {shape: count for shape, count in counts.items() if shape.card not in self.unused}
        self._counts = {shape: count for shape, count in usable.items() if count and self._size(shape)}

    def _size(self, shape: Shape) -> int:
        return shape.gpus if self.device == "cuda" else shape.cpus

    def _share(self, shape: Shape, ranks: int) -> int:
        return min(ranks, self._size(shape)) if self._pack else self._size(shape)

    def slots(self) -> int:
        """The most trials that can run at once."""
        slots = sum(count * (self._size(shape) if self._pack else 1) for shape, count in self._counts.items())
        return int(min(slots, self._most))

    def has_room(self) -> bool:
        is_free = any(self._busy[shape] < count * self._size(shape) for shape, count in self._counts.items())
        return is_free and self._taken < self._most

    def _fitting(self, settings: Settings) -> tuple[int, list[Shape]] | None:
        """The number of nodes, and the shapes that can be among them."""
        gpus, wanted = settings["gpus"], settings["accelerator"] or self.usual
        shapes = sorted((shape for shape in self._counts if wanted in (None, shape.accelerator)), reverse=True)
        most = 1 if settings["strategy"] == "dp" else min(gpus, sum(self._counts.values()))
        for crowding in (1,) if self.device == "cuda" else (1, _RANKS_PER_CORE):
            for nodes in [settings["nodes"]] if settings["nodes"] else range(1, most + 1):
                able = [shape for shape in shapes if crowding * self._size(shape) * nodes >= gpus]
                if gpus % nodes == 0 and nodes <= min(self._most, sum(self._counts[shape] for shape in able)):
                    return nodes, able
        return None

    def why_not(self, settings: Settings) -> str | None:
        if self._fitting(settings):
            return None
        wanted, known = settings["accelerator"] or self.usual, list(filter(None, self.accelerators))
        held = {shape: count for shape, count in self._counts.items() if wanted in (None, shape.accelerator)}
        if settings["accelerator"] and not held:
            return f"No node has accelerator {wanted}. {suggest(wanted, known) if known else 'Leave the axis out.'}"
        unit = f"{wanted or ''} GPU".strip() if self.device == "cuda" else "core"
        have = " and ".join(f"{count} node(s) of {self._size(shape)} {unit}(s)" for shape, count in held.items())
        where = (
            " on one node"
            if settings["strategy"] == "dp"
            else f" on {settings['nodes']} nodes"
            if settings["nodes"]
            else ""
        )
        if settings["gpus"] > sum(count * self._size(shape) for shape, count in held.items()):
            where = ""
        need = "CPU ranks" if self.device == "cpu" else "GPUs"
        cap = f", and max_nodes is {self._most}" if self._most < sum(held.values()) else ""
        return f"It needs {settings['gpus']} {need}{where}; the cluster has {have or 'none'}{cap}."

    def take(self, settings: Settings) -> Placement | None:
        """Reserves nodes for a point, or returns None if those that can hold it are busy."""
        nodes, able = self._fitting(settings) or (1, [])
        ranks, chosen = settings["gpus"] // nodes, list[Shape]()
        for shape in able:
            free = (self._counts[shape] * self._size(shape) - self._busy[shape]) // self._share(shape, ranks)
            chosen += [shape] * min(free, self._counts[shape], nodes - len(chosen))
        if len(chosen) < nodes or self._taken + nodes > self._most:
            return None
        self._taken += nodes
        for shape in chosen:
            self._busy[shape] += self._share(shape, ranks)
        return Placement(tuple(chosen), tuple(self._bundle(shape, self._share(shape, ranks)) for shape in chosen))

    def _bundle(self, shape: Shape, share: int) -> dict[str, float]:
        bundle: dict[str, float] = {"CPU": shape.cpus * share // self._size(shape)}
        bundle |= {"GPU": share} if self.device == "cuda" else {}
        bundle |= {ACCELERATOR + shape.accelerator: 0.001} if shape.accelerator else {}
        return {name: amount for name, amount in bundle.items() if amount}

    def release(self, placement: Placement) -> None:
        self._taken -= len(placement.shapes)
        for shape, bundle in zip(placement.shapes, placement.bundles, strict=True):
            self._busy[shape] -= int(bundle["GPU" if self.device == "cuda" else "CPU"])

    def overbooked(self, shapes: Sequence[Shape]) -> bool:
        """Whether a node that was counted on has gone."""
        return any(self._busy[shape] > self._counts.get(shape, 0) * self._size(shape) for shape in shapes)
