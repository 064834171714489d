"""What a step's samples cost to load, how much arithmetic it is, and how much the card could do."""

import contextlib
import itertools
import random
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from scalesweep.trainables.arithmetic.tf32 import Tf32
from scalesweep.trainables.levers.precision import AUTOCAST
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.live.taps import length_of
from scalesweep.trainables.timing import limits
from scalesweep.trainables.training import batches

_LOAD_SECONDS = 0.1


def loading(run: Run, loader: DataLoader[Any]) -> dict[str, float | None]:
    """Loads samples as a worker would. Time that is not spent computing is spent waiting for storage."""
    count, size = run.ledger.usual()
    dataset: Any = loader.dataset
    made = batches.made_by(dataset, loader.batch_size) if size > 1 else None
    only_batches = hasattr(dataset, "__getitems__") and getattr(type(dataset), "__getitem__", 0) is Dataset.__getitem__
    if loader.batch_sampler is None or made or only_batches:
        size = 1  # each item is a batch
    samples = count * size
    source: Iterator[Any]
    if isinstance(dataset, IterableDataset):
        source = iter(dataset)
        next(source, None)  # opening the stream is a cost of the epoch, not of a sample
    elif only_batches:  # as Keras's has
        source = (loader.collate_fn(dataset.__getitems__(each)) for each in loader._index_sampler)
    elif loader.batch_size:
        source = (dataset[random.randrange(len(dataset))] for _ in itertools.count())
    else:  # only its own sampler knows what an index is
        indices = itertools.chain.from_iterable(loader.batch_sampler) if loader.batch_sampler else loader.sampler
        source = (dataset[index] for index in indices)
    threads = torch.get_num_threads()
    if loader.num_workers:
        torch.set_num_threads(1)
    began, computing = time.monotonic() - _queued_s(), time.thread_time()
    loaded, deadline = [], time.monotonic() + _LOAD_SECONDS
    for sample in source:
        loaded.append(sample)
        if len(loaded) == samples or time.monotonic() > deadline:
            break
    if not loaded:
        return {}
    if loader.batch_sampler is not None and not only_batches:
        loader.collate_fn(loaded)
    scale = 1000 * samples / len(loaded)
    computed_s = time.thread_time() - computing
    found = {
        "load_ms": max(computed_s, time.monotonic() - _queued_s() - began) * scale,
        "load_cpu_ms": computed_s * scale,
    }
    if loader.num_workers:
        torch.set_num_threads(threads)
    return {**found, "dataset_samples": (items := length_of(dataset)) and items * (made or 1)}


def _queued_s() -> float:
    """For how long this thread has wanted a core and had none. On a busy host that is no wait for storage."""
    return sum(map(int, limits.read("/proc/thread-self/schedstat").split()[1:2])) / 1e9


def matmul_rate(run: Run, precision: str) -> float:
    """TFLOP/s in the fastest arithmetic that the point allows."""
    clock, size, count = run.clock, 4096, 10
    left, right = torch.randn(2, size, size, device=clock.device, dtype=AUTOCAST.get(precision, torch.float32))
    with Tf32(precision != "fp32"):
        left @ right
        begin = clock.mark()
        for _ in range(count):
            left @ right
    clock.wait(end := clock.mark())
    return 2 * size**3 * count / clock.between(begin, end) / 1e12


def work(run: Run) -> Generator[None, None, dict[str, Any]]:
    """It comes last, since the counter does not suit every model, and then ends the training.

    No graph is replayed under it.
    """
    from scalesweep.trainables.probes.operators import Operators

    eager = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    with eager("force_eager"), Operators(run.clock.device) as operators:
        yield
    return {"step_tflop": operators.flop() / 1e12 or None, "operators": operators.text()}
