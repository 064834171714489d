"""Experiments after the timed window. Each takes one cost away, and the difference is that cost."""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from scalesweep.trainables import batches, precision, replay, strategies
from scalesweep.trainables.feed import Feed, is_iterable
from scalesweep.trainables.kernels import KernelTimer
from scalesweep.trainables.replay import Replayer
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.trainer import Trainer
from scalesweep.trainables.workload import Workload

_LOAD_SECONDS = 0.1
_REPLAY_BYTES = 2**28


def probe(workload: Workload, feed: Feed, replayer: Replayer, replays_only: bool) -> dict[str, Any]:
    trainer, cuda = replayer.trainer, replayer.trainer.device.type == "cuda"
    on_host = _some_batches(feed)
    feed.close()
    for group in trainer.optimizer.param_groups:  # ranks that step without exchange must not drift apart
        if group.get("lr") is not None:
            group["lr"] = group["lr"] * 0

    found: dict[str, Any] = {"gradient_mib": trainer.gradient_bytes / 2**20}
    found["replay_host_ms"] = found["replay_device_ms"] = replayer.time_ms(on_host)
    held = [trainer.place(batch) for batch in on_host]
    if cuda and any(not tensor.is_cuda for tensor in batches.tensors(on_host)):
        found["replay_device_ms"] = replayer.time_ms(held)
    if replays_only:
        return found

    found["replay_alone_ms"] = found["replay_device_ms"]
    if isinstance(trainer.model, torch.nn.DataParallel):
        cards, trainer.forward = len(trainer.model.device_ids), trainer.model.module
        held = [batches.map_leaves(lambda leaf: _share(leaf, feed.batch_size, cards), batch) for batch in held]
    if torch.distributed.is_initialized() or isinstance(trainer.model, torch.nn.DataParallel):
        strategies.isolate(trainer.model)
        found["replay_alone_ms"] = replayer.time_ms(held, exchange=False)
    if torch.distributed.is_initialized():
        found["replay_again_ms"] = replayer.time_ms(held, exchange=False)

    if cuda:
        count = max(1, min(len(held), int(0.1 / replayer.step_s)))
        timer = KernelTimer()
        replayer.steps(held, count, exchange=False)
        found["kernel_ms"] = timer.stop_ms(count)
    with contextlib.suppress(Exception), torch.compiler.set_stance("force_eager"):  # it does not know every operator
        with FlopCounterMode(display=False) as counter:
            trainer.backward(held[0], exchange=False)
        found["step_tflop"] = counter.get_total_flops() * trainer.accumulate / 1e12
    if not any(tensor.is_cuda for tensor in batches.tensors(on_host)):
        found |= _load_cost(workload, feed.batch_size * trainer.accumulate, single_thread=feed.rhythm.round > 0)
    if cuda:
        found["matmul_tflop_per_s"] = _matmul_rate(trainer)
    return found


def _some_batches(feed: Feed) -> list[Any]:
    """Several if they come quickly, since shapes may vary from one to the next."""
    held, deadline = [feed.next()[0]], time.monotonic() + replay.SECONDS
    size = sum(tensor.nbytes for tensor in batches.tensors(held))
    while len(held) < 8 and (len(held) + 1) * size < _REPLAY_BYTES and time.monotonic() < deadline:
        held.append(feed.next()[0])
    return held


def _share(leaf: Any, rows: int, cards: int) -> Any:
    """What DataParallel would send to one card."""
    return leaf[: rows // cards] if isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (rows,) else leaf


def _load_cost(workload: Workload, samples: int, single_thread: bool) -> dict[str, float]:
    """Loads samples as a worker would. Time that is not spent computing is spent waiting for storage."""
    dataset = workload.dataset
    source: Iterator[Any]
    if is_iterable(dataset):
        source = iter(dataset)
        next(source, None)  # opening the stream is a cost of the epoch, not of a sample
    else:
        source = (dataset[random.randrange(len(dataset))] for _ in itertools.count())
    if single_thread:
        torch.set_num_threads(1)
    began, computing = time.monotonic(), time.thread_time()
    loaded = []
    for sample in source:
        loaded.append(sample)
        if len(loaded) == samples or time.monotonic() - began > _LOAD_SECONDS:
            break
    if not loaded:
        return {}
    (workload.collate or batches.collate)(loaded)
    scale = 1000 * samples / len(loaded)
    return {"load_ms": (time.monotonic() - began) * scale, "load_cpu_ms": (time.thread_time() - computing) * scale}


def _matmul_rate(trainer: Trainer) -> float:
    """TFLOP/s in the fastest arithmetic that the point allows."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision.uses_tf32()[0] else "ieee"
    clock, size, count = Clock(trainer.device), 4096, 10
    left, right = torch.randn(2, size, size, device=trainer.device, dtype=trainer.dtype or torch.float32)
    left @ right
    begin = clock.mark()
    for _ in range(count):
        left @ right
    clock.wait(end := clock.mark())
    return 2 * size**3 * count / clock.between(begin, end) / 1e12
