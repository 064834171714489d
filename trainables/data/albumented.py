"""Each of Albumentations' transforms has generators of its own, whose numbers every worker would repeat.

Without a `seed` they come from the system's entropy. So any other independent numbers give the same augmentation.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import chance


class _Loans:
    def __init__(self, seed: int | None) -> None:
        self._chance = random.Random(seed)  # not the global one, which a dataset may seed for each sample
        self._lent: dict[int, tuple[Any, Any]] = {}  # each generator, and what stands in for it
        self._seeds: dict[Any, int] = {}  # by state: an image's and a mask's may have been put in step
        self._notes: dict[int, Any] = {}  # of each transform's last draws

    def generator(self, name: str, make: Function) -> property:
        def read(transform: Any) -> Any:
            own = vars(transform)[name]
            if id(own) not in self._lent and vars(transform).get("seed") is None and (ways := chance.ways(own)):
                seed = self._seeds.setdefault(chance.frozen(ways[0]()), self._chance.getrandbits(64))
                self._lent[id(own)] = own, make(seed)
            return self._lent.get(id(own), (own, own))[1]

        return property(read, lambda transform, value: vars(transform).update({name: value}))

    def give(self, original: Function, transform: Any, *args: Any, **kwargs: Any) -> None:
        """Those that the script hands a transform for one sample stay its own."""
        self._lent |= {id(each): (each, each) for each in (*args, *kwargs.values())}
        original(transform, *args, **kwargs)

    def notes(self) -> property:
        def write(transform: Any, value: Any) -> None:
            self._notes[id(transform)] = value
            vars(transform).setdefault("params", value)

        return property(lambda transform: self._notes.get(id(transform), vars(transform)["params"]), write)


@contextlib.contextmanager
def independent(seed: int | None = None) -> Iterator[None]:
    """Inside, unseeded transforms draw new numbers, and using them leaves them as they were."""
    with Patches() as patches:
        if hasattr(transform := getattr(sys.modules.get("albumentations"), "BasicTransform", None), "set_random_state"):
            loans, numpy = _Loans(seed), sys.modules["numpy.random"]
            patches.set(transform, "params", loans.notes())
            for kind in (transform, sys.modules["albumentations"].BaseCompose):
                patches.set(kind, "py_random", loans.generator("py_random", random.Random))
                patches.set(kind, "random_generator", loans.generator("random_generator", numpy.default_rng))
                patches.around(kind, "set_random_state")(loans.give)
        yield
