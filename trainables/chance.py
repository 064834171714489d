"""The process's global random generators on the host: Python's, torch's, and NumPy's if it is in use."""

import contextlib
import pickle
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch


def _generators() -> dict[str, tuple[Any, Any, Any]]:
    """How each is read, restored and seeded, past any function that has been patched."""
    host, python = torch.default_generator, vars(random)["_inst"]
    found: dict[str, tuple[Any, Any, Any]] = {
        "random": (python.getstate, python.setstate, python.seed),
        "torch": (host.get_state, host.set_state, host.manual_seed),
    }
    if numpy := getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None):
        found["numpy"] = numpy.get_state, numpy.set_state, numpy.seed
    return found


def states() -> dict[str, int]:
    """A checksum of each. It changes whenever a number is drawn."""
    read = {name: get() for name, (get, _, _) in _generators().items()}
    return {
        name: zlib.crc32(pickle.dumps(state.tolist() if name == "torch" else state)) for name, state in read.items()
    }


def seed(*key: Any) -> int:
    number = zlib.crc32(repr(key).encode())
    for _, _, start in _generators().values():
        start(number)
    return number


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """What is drawn inside leaves no trace."""
    saved = [(restore, get()) for get, restore, _ in _generators().values()]
    try:
        yield
    finally:
        for restore, state in saved:
            restore(state)
