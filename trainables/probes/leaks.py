"""What keeps tensors from step to step, and the line that has it do so."""

import ast
import gc
import itertools
import linecache
import re
from collections.abc import Iterator
from typing import Any

import torch

from scalesweep.trainables.live.taps import length_of
from scalesweep.trainables.training import batches, graph, origins
from scalesweep.trainables.training.origins import Site

_MIB = 2**20
_KEPT_BYTES = 32 * _MIB  # of batches, from which a `cycle` matters
_MUCH_BYTES, _LONG_RUN = 256 * _MIB, 100_000  # that a list would come to hold, in an epoch or in so many steps
_GAINED_NODES = 8  # in each step. Each keeps about a kilobyte, and a sum of losses keeps all their graphs
_CONTAINERS = (list, dict)


class Leaks:
    def __init__(self) -> None:
        self.sites: dict[str, Site | None] = {}  # these two by kind of finding
        self.details: dict[str, str] = {}
        self._sizes = {key: _size(value) for key, value in _named()}

    def judge(self, steps: int, files: set[str], epoch_steps: float | None) -> None:
        """`files` are the user's that ran in those steps."""
        files = files | {frame.f_code.co_filename for frame in origins.stack()}
        for (file, name), value in _named():
            if (gained := _size(value) - self._sizes.get((file, name), _size(value))) < steps:
                continue
            word, places = re.escape(str(name)), [file, *sorted(files)]
            site = _first(places, rf"\b{word}(\.(append|extend)\(|\[.*\] *=[^=]| *\+=| *=.*\b{word}\b)")
            has_limit = _first(places, rf"len\(\S*\b{word}\) *[<>=]|\b{word}\.pop\(|\bdel \S*\b{word}\[")
            if site and not has_limit:  # as a replay buffer has
                lasts = epoch_steps if isinstance(value, dict) or _is_emptied(site.file, name) else None
                if detail := _of_growth(name, value, gained, steps, lasts or _LONG_RUN):
                    self.sites["leak"], self.details["leak"] = site, detail
        cycles = [each for each in gc.get_objects() if type(each) is itertools.cycle]
        if (kept := sum(map(_kept_by, cycles))) > _KEPT_BYTES:
            self.sites["cycle"] = next((site for file in sorted(files) for site in _mentions(file, "cycle")), None)
            self.details["cycle"] = (
                f"itertools.cycle keeps every batch, {kept / _MIB:,.0f} MiB in all. After one epoch it repeats them, "
                "in the same order and with the same augmentation."
            )


def _kept_by(cycle: Any) -> float:
    """Bytes, once it has been through its source."""
    parts = gc.get_referents(cycle)
    saved = next((each for each in parts if isinstance(each, list)), [])
    if not (size := _bytes(saved)) or not _is_its_own(saved):
        return 0
    return size * max(length_of(each) or 0 for each in parts if not isinstance(each, type)) / len(saved)


def _is_its_own(saved: list[Any]) -> bool:
    """Whether nothing but the cycle's list holds its items."""
    return sum(isinstance(each, list | tuple) for each in gc.get_referrers(saved[0])) < 2


def _is_emptied(file: str, name: str) -> bool:
    """Whether it begins anew in a loop or a function, and so probably in each epoch."""
    blocks = (
        each for each in ast.walk(origins.syntax(file)) if isinstance(each, ast.For | ast.While | ast.FunctionDef)
    )
    inside = (node for block in blocks if getattr(block, "name", "") != "__init__" for node in ast.walk(block))
    return any(
        (_name(node) == name and isinstance(node.ctx, ast.Store))  # type: ignore[attr-defined]
        or (isinstance(node, ast.Attribute) and (_name(node.value), node.attr) == (name, "clear"))
        for node in inside
    )


def _name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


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


def _of_growth(name: str, value: Any, gained: int, steps: int, lasts: float) -> str | None:
    """It has gained so many items or nodes in `steps`, and goes on for as many as it `lasts`."""
    if not isinstance(value, torch.Tensor):
        items = [*(value.values() if isinstance(value, dict) else value)][-gained:]
        if (size := _bytes(items) / steps) * lasts >= _MUCH_BYTES:
            return f"`{name}` keeps {size / 1024:,.0f} KiB more at each step."
        gained = sum(1 for _ in graph.nodes(list(batches.tensors(items))))
    return f"`{name}` keeps the graph of every step." if gained >= _GAINED_NODES * steps else None


def _first(files: list[str], pattern: str) -> Site | None:
    texts = ((file, number, text) for file in files for number, text in enumerate(linecache.getlines(file), 1))
    return next((Site(file, number) for file, number, text in texts if re.search(pattern, text.split("#")[0])), None)


def _mentions(file: str, name: str) -> Iterator[Site]:
    return (Site(file, vars(node)["lineno"]) for node in ast.walk(origins.syntax(file)) if _name(node) == name)
