"""How fast GPUs exchange: as `scalesweep links` measured it, as fitted to measured steps, or as others report it."""

import bisect
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from scalesweep.trainables.vocabulary.errors import InputError, suggest

MIB = 2**20
CROWDING = 0.02  # what compute grows by at each doubling of the GPUs
# Both are from NCCL's own tuning model: the start of an exchange, and the share of the bus that a tree then uses.
LAUNCH_S, _TREE_SHARE = 4.4e-6, 0.12
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Figure = Annotated[float, Field(allow_inf_nan=False)]


class Link(pydantic.BaseModel, frozen=True):
    """docs/reference/predict.md says what each field is."""

    name: str
    latency_s: Annotated[_Figure, Field(ge=0)]
    bytes_per_s: Annotated[dict[Annotated[int, Field(gt=0)], Positive], Field(min_length=1)]
    tree_latency_s: Annotated[_Figure, Field(ge=0)] | None = None
    doubt: Annotated[_Figure, Field(ge=1)] = 2.0
    crowding: _Figure = CROWDING
    busy_cores: _Figure = 0.0
    sharing: _Figure = 0.0
    fatigue: _Figure = 0.0
    slowing: dict[Positive, Positive] = {}

    def rate(self, size: float, gpus_per_node: float, total: float) -> float:
        """Bus bandwidth, for `size` bytes of a step's `total`."""
        slower = gpus_per_node**self.sharing * (max(total, MIB) / (100 * MIB)) ** self.fatigue
        return _between(self.bytes_per_s, size) / slower / _between(self.slowing or {1: 1}, total / MIB)


def _between(table: Mapping[Any, float], size: float) -> float:
    """By the logarithm of the size, and level beyond the table's ends."""
    sizes = sorted(table)
    at = bisect.bisect(sizes, size)
    if at in (0, len(sizes)):
        return table[sizes[max(0, at - 1)]]
    low, high = sizes[at - 1 : at + 1]
    return table[low] + (table[high] - table[low]) * math.log(size / low) / math.log(high / low)


class Links(pydantic.BaseModel, frozen=True):
    within: Link | None = None
    between: Link | None = None
    device: Literal["cuda", "cpu"] = "cuda"
    gpus_per_node: Annotated[int, Field(gt=0)] | None = None
    cores_per_node: Positive | None = None
    copy_bytes_per_s: Positive | None = None
    compute_doubt: Positive = 0.12
    placements: dict[str, Positive] = {}
    slow_pairs: list[str] = []

    def link(self, nodes: int) -> Link:
        link, place = (self.between, "between") if nodes > 1 else (self.within, "within")
        if link is None:
            raise InputError(
                f"These links were not measured {place} nodes. Add a cited one, as in --links "
                f"FILE+{'ethernet' if nodes > 1 else 'pcie'}, or change --gpus-per-node."
            )
        return link

    def seconds(self, size: float, gpus: int, nodes: int, total: float) -> float:
        """Of one all-reduce of `size` bytes, in a step that exchanges `total`."""
        link, inner, each = self.link(nodes), self.within or self.link(nodes), gpus / nodes
        rate, hops = link.rate(size, each, total), 2 * (gpus - 1)
        if link.name in BETWEEN and each > 1:  # a cited network knows nothing of the way to its cards
            rate = min(rate, inner.rate(size, each, total))
        ring = hops * size / gpus / rate
        if link.tree_latency_s is None:  # gloo's ring moves in rounds, each of which waits for the slowest hop
            seconds = ring + hops * link.latency_s
        else:
            ring += 2 * (nodes - 1) * link.latency_s + 2 * (gpus - nodes) * inner.latency_s
            depth = (each - 1) * (inner.tree_latency_s or inner.latency_s) + math.log2(nodes) * link.tree_latency_s
            seconds = LAUNCH_S + min(ring, 2 * depth + size / (_TREE_SHARE * rate))
        return seconds * self.placements.get(f"{gpus}/{nodes}", 1)


def _cited(name: str, gb_per_s: float, ring_us: float, tree_us: float, **more: float) -> tuple[str, Link]:
    latencies = {"latency_s": ring_us / 1e6, "tree_latency_s": tree_us / 1e6}
    return name, Link.model_validate({"name": name, "bytes_per_s": {MIB: gb_per_s * 1e9}} | latencies | more)


# docs/reference/predict.md gives the sources.
WITHIN = dict([_cited("nvlink", 200, 3.4, 0.94), _cited("pcie", 5, 5.7, 1.8, doubt=4)])
BETWEEN = dict(
    [
        _cited("infiniband", 24, 9.6, 5, doubt=4),
        _cited("infiniband-per-gpu", 24, 9.6, 5, doubt=4, sharing=-1),
        _cited("ethernet", 0.6, 9.6, 5, doubt=4),
    ]
)


def usual(card: str) -> str:
    """The links that such cards mostly come with. An NVL card's bridge joins only a few, so PCIe sets the pace."""
    if re.search(r"NVL|PCIE", card, re.I) or not re.search(r"SXM|HBM3|H20|H800|B200|B300", card):
        return "pcie+ethernet"
    return "nvlink+infiniband" if re.search("[PV]100", card) else "nvlink+infiniband-per-gpu"


def resolve(given: Links | str | os.PathLike[str] | None, card: str = "") -> Links:
    """Names and a file, joined by `+`. A link that no name gives is the card's usual one."""
    if isinstance(given, Links):
        return given
    text = os.fspath(given) if given else usual(card)
    names = [text] if Path(text).is_file() else text.split("+")
    files = [name for name in names if name.lower() not in WITHIN | BETWEEN]
    links = _read(files[0]) if files else Links()
    for name in map(str.lower, names if files else [*usual(card).split("+"), *names]):
        links = links.model_copy(
            update={"within": WITHIN.get(name, links.within), "between": BETWEEN.get(name, links.between)}
        )
    return links


def _read(name: str) -> Links:
    try:
        return Links.model_validate_json(Path(name).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"--links {name}: {error.strerror}. {suggest(name, WITHIN | BETWEEN)}") from None
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it so, or run `scalesweep links` again.") from None
    except pydantic.ValidationError as errors:
        first = errors.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the file"
        raise InputError(f"{name}: {key}: {first['msg']}. Fix it, or run `scalesweep links` again.") from None
