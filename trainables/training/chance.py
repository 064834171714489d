"""Random generators: the process's global ones (Python's, torch's, and NumPy's if it is in use), and a script's own."""

import contextlib
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


def _generators() -> dict[str, Any]:
    found = {"random": vars(random)["_inst"], "torch": torch.default_generator}
    if numpy := getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None):
        found["numpy"] = numpy
    return found


def sources() -> list[Any]:
    return list(_generators().values())


def ways(thing: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How a generator's state is read and written. None for anything else."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return thing.getstate, thing.setstate
    if isinstance(thing, torch.Generator) or (numpy and isinstance(thing, numpy.RandomState)):
        return thing.get_state, thing.set_state
    if numpy and isinstance(thing, numpy.Generator):
        return lambda: thing.bit_generator.state, lambda state: setattr(thing.bit_generator, "state", state)
    return None


def frozen(state: Any) -> tuple[bool, bytes]:
    """A generator's state in a form that `==` can compare."""
    return (True, bytes(state.tolist())) if isinstance(state, torch.Tensor) else (False, pickle.dumps(state))


def thawed(state: tuple[bool, bytes]) -> Any:
    return torch.frombuffer(bytearray(state[1]), dtype=torch.uint8) if state[0] else pickle.loads(state[1])


def states() -> dict[str, int]:
    """A checksum of each global generator on the host. It changes whenever a number is drawn."""
    return {name: zlib.crc32(frozen(how[0]())[1]) for name, each in _generators().items() if (how := ways(each))}


def seed(*key: Any) -> int:
    """Past any function that has been patched."""
    number = zlib.crc32(repr(key).encode())
    for name, each in _generators().items():
        (each.manual_seed if name == "torch" else each.seed)(number)
    return number


def of_device(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def kept(*others: Any) -> Iterator[None]:
    """What is drawn inside, from the host's global generators and from these, leaves no trace."""
    saved = [(how[1], how[0]()) for each in (*sources(), *others) if (how := ways(each))]
    try:
        yield
    finally:
        for restore, state in saved:
            restore(state)
