"""Verifying: a fixed number of steps, from a given seed, whose losses and batches are noted.

Each batch and each step gets a seed of its own. So a lever that draws random numbers in another order, or in another
process, still trains on the same samples with the same augmentation.
"""

import itertools
import operator
import random
import statistics
import time
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher

from scalesweep.trainables.data import albumented
from scalesweep.trainables.data.deferred import glimpse
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.live.iterations import Iteration
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.live.taps import Tap
from scalesweep.trainables.training import batches, chance
from scalesweep.trainables.training.loaders import Internal
from scalesweep.trainables.training.origins import STANDARD, caller, owner
from scalesweep.trainables.vocabulary.job import ENOUGH, Report, enough_steps

_SHARED = "workers_share_seed"
_AUDIT_EVERY = 16  # steps
_KEEP_ENTROPY = (STANDARD, "torch")  # as for a temporary file's name


def verify(run: Run) -> Generator[None, None, Report]:
    """Call it before the script begins. Afterwards the script draws its numbers as it would have."""
    patches = Patches()
    _shift_seeds(run.job.seed, patches)
    _seed_batches(run, patches)
    patches.set(run.training, "audit_every", _AUDIT_EVERY)
    patches.set(run.training, "is_verifying", True)
    return _Notes(run, patches).take()


def _shift_seeds(by: int, patches: Patches) -> None:
    """A script that fixes its own seed must differ from seed to seed too, and one that gives none must not."""

    def shifted(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = next(iter((*args, *kwargs.values())), None)
        return original((given + by) % 2**32 if isinstance(given, int) else zlib.crc32(repr((given, by)).encode()))

    @patches.around(random.Random, "seed")
    def own(original: Function, generator: Any, a: Any = None, version: int = 2) -> None:
        if a is None and owner(caller(random.__file__).f_code.co_filename) not in _KEEP_ENTROPY:
            a = random.getrandbits(32)
        original(generator, a, version)

    @patches.after_import("numpy.random")
    def numpy(module: Any) -> None:
        module.seed(by)
        patches.around(module, "seed")(shifted)
        patches.set(module.bit_generator, "randbits", random.getrandbits)  # the entropy of all its generators

    torch.manual_seed(by)
    random.seed(by)
    for module, name in ((torch, "manual_seed"), (torch.random, "manual_seed"), (random, "seed")):
        patches.around(module, name)(shifted)


def _seed_batches(run: Run, patches: Patches) -> None:
    seed, plain = run.job.seed, vars(DataLoader)["_index_sampler"].fget

    class Seeded:
        def __init__(self, loader: DataLoader[Any]) -> None:
            self._sampler, self._generator = plain(loader), loader.generator

        def __len__(self) -> int:
            return len(self._sampler)

        def __iter__(self) -> Iterator[Any]:
            epoch, source = run.taps.opened, None
            for number in itertools.count():
                with chance.kept():
                    start = chance.seed(seed, epoch, number)
                    if source is None and self._generator:  # workers that persist draw from it less often
                        self._generator.manual_seed(start)
                    indices = next(source := source or iter(self._sampler), self)
                if indices is self:
                    return
                yield indices

    def sampler(loader: DataLoader[Any]) -> Any:
        return plain(loader) if isinstance(loader, Internal) else Seeded(loader)

    def fetch(original: Function, fetcher: Any, indices: Any) -> Any:
        worker, count = get_worker_info(), vars(fetcher).get("count", 0)
        fetcher.count = count + 1
        place = count * worker.num_workers + worker.id if worker else count
        own = chance.states() if worker and not count else {}
        key = indices if isinstance(fetcher, _MapDatasetFetcher) else place
        with chance.kept(), albumented.independent(chance.seed(seed, key)):
            before = own and chance.states()
            batch = original(fetcher, indices)
            for name, state in own.items():
                if worker and chance.states()[name] != before[name]:
                    # A new file would pass for one that the dataset reads, and that has changed.
                    Path(run.setup.mailbox, f"stream-{run.setup.rank}.{name}.{state}-{worker.id}").mkdir(exist_ok=True)
        return batch

    patches.set(DataLoader, "_index_sampler", property(sampler))
    for fetcher in (_MapDatasetFetcher, _IterableDatasetFetcher):
        patches.around(fetcher, "fetch")(fetch)


class _Notes:
    def __init__(self, run: Run, patches: Patches) -> None:
        self._run, self._patches = run, patches
        self._losses: list[torch.Tensor] = []  # of the step in progress
        self._batches: defaultdict[Iteration, list[list[int]]] = defaultdict(list)  # a checksum of each sample
        self._scaled: tuple[Any, Any] = None, None
        self._dataset: str | None = None  # the training's class of it
        patches.add(run.steps.around_backward, self._note_loss)

        @patches.around(torch.amp.GradScaler, "scale")
        def scale(original: Function, scaler: Any, loss: Any) -> Any:
            self._scaled = original(scaler, loss), loss
            return self._scaled[0]

        @patches.around(Tap, "fetch")
        def fetch(original: Function, tap: Tap) -> Any:
            batch, size = original(tap)
            self._batches[tap.record].append(batches.checksums(batches.map_leaves(glimpse, batch), size))
            return batch, size

    def _note_loss(self, backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        for root in batches.tensors(tensors):
            self._losses.append((self._scaled[1] if root is self._scaled[0] else root).detach().float().mean())
        backward(tensors, *args, **kwargs)

    def take(self) -> Generator[None, None, Report]:
        run, curve, ends = self._run, [], []
        del self._losses[: -run.steps.last_backwards]  # where no optimizer is seen, the first steps are not either
        if (loader := run.iterations.loader()) is not None:
            self._dataset = type(loader.dataset).__qualname__
        while True:
            curve.append(sum(loss.item() for loss in self._losses))
            self._losses.clear()
            ends.append(time.monotonic())
            step_s = statistics.median(map(operator.sub, ends[1:], ends)) if len(ends) > 1 else 1
            if len(curve) >= (enough_steps(max(step_s, 1e-6)) if run.job.steps == ENOUGH else run.job.steps):
                break
            number = chance.seed(run.job.seed, "step", len(curve))
            if run.clock.device.type == "cuda":
                torch.cuda.manual_seed(number)
            yield
        self._patches.close()
        figures = {"audits": len(run.training.audited), "step_error": max(run.training.audited, default=None)}
        streams = [each.name.rpartition("-")[0] for each in Path(run.setup.mailbox).glob("stream-*")]
        flags = [_SHARED] if len(set(streams)) < len(streams) else []
        return Report(run.rank, figures=figures | self._samples(), flags=flags, losses=curve)

    def _samples(self) -> dict[str, Any]:
        epochs = [[row for batch in each for row in batch] for source, each in self._batches.items() if source.training]
        return {
            "dataset": self._dataset,
            "batches_checksum": f"{zlib.crc32(repr(epochs).encode()):08x}",
            "repeated_samples": sum(len(rows) - len(set(rows)) for rows in epochs),
        }
