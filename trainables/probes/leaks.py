"""What keeps tensors from step to step, and the line that has it do so."""

import ast
import gc
import itertools
import linecache
import re
from collections.abc import Iterator
from typing import Any

import torch

from scalesweep.trainables.training import batches, graph, origins
from scalesweep.trainables.training.origins import Site

_MIB = 2**20
_KEPT_BYTES = 32 * _MIB  # of batches, from which a `cycle` matters
_GAINED_BYTES = 64 * 1024  # in each step, from which a list matters: 6 GiB in 100,000 steps
_GAINED_NODES = 8  # in each step. Each keeps about a kilobyte, and a sum of losses keeps all their graphs
_CONTAINERS = (list, dict)


class Leaks:
    def __init__(self) -> None:
        self.sites: dict[str, Site | None] = {}  # these two by kind of finding
        self.details: dict[str, str] = {}
        self._sizes = {key: _size(value) for key, value in _named()}

    def judge(self, steps: int, files: set[str]) -> None:
        """`files` are the user's that ran in those steps."""
        files = files | {frame.f_code.co_filename for frame in origins.stack()}
        for (file, name), value in _named():
            if (gained := _size(value) - self._sizes.get((file, name), _size(value))) < steps:
                continue
            if isinstance(value, torch.Tensor):
                detail = f"`{name}` keeps the graph of every step." if gained >= _GAINED_NODES * steps else None
            else:
                detail = _of_container(name, [*(value.values() if isinstance(value, dict) else value)][-gained:], steps)
            grows = rf"\b{name}(\.(append|extend)\(|\[.*\] *=[^=]| *\+=| *=.*\b{name}\b)"
            if detail and (site := _first([file, *sorted(files)], grows)):
                self.sites["leak"], self.details["leak"] = site, detail
        cycles = [each for each in gc.get_objects() if type(each) is itertools.cycle]
        kept = [_bytes(saved) for each in cycles for saved in gc.get_referents(each) if _is_saved(saved)]
        if sum(kept) > _KEPT_BYTES:
            self.sites["cycle"] = next((site for file in sorted(files) for site in _mentions(file, "cycle")), None)
            self.details["cycle"] = (
                f"itertools.cycle keeps every batch, {sum(kept) / _MIB:,.0f} MiB so far. After one epoch it repeats "
                "them, in the same order and with the same augmentation."
            )


def _is_saved(referent: Any) -> bool:
    """The list in which a cycle has kept its items, unless the script holds those itself."""
    if not isinstance(referent, list) or not referent:
        return False
    return sum(isinstance(each, list | tuple) for each in gc.get_referrers(referent[0])) < 2


def _named() -> Iterator[tuple[tuple[str, str], Any]]:
    """The user's variables on the stack, and the attributes of the user's objects among them."""
    for frame in origins.stack():
        for name, value in list((frame.f_globals | dict(frame.f_locals)).items()):
            is_users = origins.owner(getattr(type(value).__init__, "__code__", _named.__code__).co_filename) is None
            for own, held in [(name, value), *(getattr(value, "__dict__", {}).items() if is_users else ())]:
                if type(held) in _CONTAINERS or (type(held) is torch.Tensor and held.grad_fn):
                    yield (frame.f_code.co_filename, own), held


def _size(value: Any) -> int:
    return sum(1 for _ in graph.nodes(value)) if isinstance(value, torch.Tensor) else len(value)


def _bytes(content: Any) -> int:
    return sum(each.nbytes for each in batches.tensors(content) if each.layout is torch.strided)


def _of_container(name: str, gained: list[Any], steps: int) -> str | None:
    if (size := _bytes(gained) / steps) >= _GAINED_BYTES:
        return f"`{name}` keeps {size / _MIB:.2g} MiB more at each step."
    if sum(1 for _ in graph.nodes(list(batches.tensors(gained)))) >= _GAINED_NODES * steps:
        return f"`{name}` keeps the graph of every step."
    return None


def _first(files: list[str], pattern: str) -> Site | None:
    texts = ((file, number, text) for file in files for number, text in enumerate(linecache.getlines(file), 1))
    return next((Site(file, number) for file, number, text in texts if re.search(pattern, text.split("#")[0])), None)


def _mentions(file: str, name: str) -> Iterator[Site]:
    for node in ast.walk(origins.syntax(file)):
        if isinstance(node, ast.Name | ast.Attribute) and name in (getattr(node, "id", ""), getattr(node, "attr", "")):
            yield Site(file, node.lineno)
