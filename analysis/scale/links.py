"""How fast GPUs exchange: as `scalesweep links` measured it, as fitted to measured steps, or as others report it."""

import math
import os
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
from pydantic import Field

from scalesweep.vocabulary.errors import InputError, suggest

MIB = 2**20
CROWDING = 0.02  # what compute grows by at each doubling of the GPUs
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Figure = Annotated[float, Field(allow_inf_nan=False)]


class Link(pydantic.BaseModel, frozen=True):
    """docs/predict.md says what each field is."""

    name: str
    latency_s: Annotated[_Figure, Field(ge=0)]
    bytes_per_s: Annotated[dict[Annotated[int, Field(gt=0)], _Positive], Field(min_length=1)]
    doubt: Annotated[_Figure, Field(ge=1)] = 2.0
    crowding: _Figure = CROWDING
    busy_cores: _Figure = 0.0
    sharing: _Figure = 0.0
    fatigue: _Figure = 0.0


class Links(pydantic.BaseModel, frozen=True):
    within: Link | None = None
    between: Link | None = None
    device: Literal["cuda", "cpu"] = "cuda"
    gpus_per_node: Annotated[int, Field(gt=0)] | None = None
    cores_per_node: _Positive | None = None
    copy_bytes_per_s: _Positive | None = None
    compute_doubt: _Positive = 0.12
    placements: dict[str, _Positive] = {}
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
        """Of one ring all-reduce of `size` bytes, in a step that exchanges `total`."""
        link = self.link(nodes)
        sizes, rates = zip(*sorted(link.bytes_per_s.items()), strict=True)
        rate = np.interp(math.log(max(size, 1)), np.log(sizes), rates) if len(sizes) > 1 else rates[0]
        rate /= (gpus / nodes) ** link.sharing * (max(total, MIB) / (100 * MIB)) ** link.fatigue
        hops = 2 * (gpus - 1)
        return float(hops * (link.latency_s + size / gpus / rate) * self.placements.get(f"{gpus}/{nodes}", 1))


# docs/predict.md gives the sources.
WITHIN = {
    "nvlink": Link(name="nvlink", latency_s=3.4e-6, bytes_per_s={MIB: 200e9}),
    "pcie": Link(name="pcie", latency_s=5.7e-6, bytes_per_s={MIB: 5e9}, doubt=4),
}
BETWEEN = {
    "infiniband": Link(name="infiniband", latency_s=9.6e-6, bytes_per_s={MIB: 24e9}, doubt=4),
    "ethernet": Link(name="ethernet", latency_s=9.6e-6, bytes_per_s={MIB: 0.6e9}, doubt=4),
}


def usual(card: str) -> str:
    """The links that such cards mostly come with."""
    has_nvlink = any(sign in card for sign in ("SXM", "HBM3", "H200", "H800", "B200", "B300"))
    return "nvlink+infiniband" if has_nvlink else "pcie+ethernet"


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
