"""One rank of a workload's trial, from a fresh process to its report."""

import importlib
import importlib.util
import inspect
import os
import random
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits

from scalesweep.trainables import precision, runtime
from scalesweep.trainables.feed import Feed
from scalesweep.trainables.job import Invalid, Job, Relaunch, Report, Seat
from scalesweep.trainables.probes import probe
from scalesweep.trainables.replay import Replayer, rehearse
from scalesweep.trainables.strategies import FIND_UNUSED
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.timing.meter import Meter, Next
from scalesweep.trainables.trainer import Trainer
from scalesweep.trainables.workload import Workload

_TOO_SLOW = "It would not win even if it never waited for data."


def run(job: Job, seat: Seat, mailbox: str) -> None:
    """Rank and world size come from torchrun's environment variables, which the workload may read too."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if torch.get_num_threads() != (threads := int(os.environ["OMP_NUM_THREADS"])):
        threadpool_limits(threads, "openmp")  # torch.set_num_threads makes a pool that slows each worker's start
    devices = _devices(job, seat)
    precision.require(job.settings["precision"], devices[0])
    agree = _join(job, seat, devices[0], mailbox) if ranks > 1 else list

    build = _import(job)
    _apply_backends(job)
    _seed(0)  # every rank builds the same model and dataset
    workload = build(**job.params)
    if not isinstance(workload, Workload):
        raise Invalid(f"{job.workload} returned a {type(workload).__name__}. Return a scalesweep.trainables.Workload.")
    _seed(1 + rank)
    _apply_backends(job)  # again, since `build` may have set them its own way

    def make_feed(job: Job) -> Feed:
        return Feed(workload, job, devices[0], rank, ranks)

    trainer, feed = Trainer(workload, job, devices), make_feed(job)
    trainer.non_blocking = feed.pinned
    agree([0])
    try:
        began, rehearsing = time.monotonic(), job.replays_only and feed.rhythm.round
        replays = rehearse(job, make_feed, Replayer(trainer, agree)) if rehearsing else {}
        if replays and not agree([_may_win(job, replays["replay_host_ms"])])[0]:
            runtime.send(Report(rank, "pruned", _TOO_SLOW, figures=replays | runtime.describe(devices[0])), mailbox)
            runtime.linger()
        give_up_below, spent = job.give_up_below / ranks, time.monotonic() - began
        meter = Meter(Clock(devices[0]), job.measure, agree, give_up_below, spent, warm=bool(replays))
        _train(trainer, feed, meter)
    except RuntimeError as error:
        if FIND_UNUSED in str(error) and job.mode != FIND_UNUSED:
            raise Relaunch(FIND_UNUSED) from error
        raise

    report = meter.report(rank)
    report.gpus, report.final = len(devices), bool(replays) or not job.probe
    report.figures |= replays | runtime.describe(devices[0]) | {"tokens_per_sample": workload.tokens_per_sample}
    report.flags += trainer.flags + ["nonfinite_loss"] * (not trainer.loss_is_finite())
    report.flags += ["unused_parameters"] * (job.mode == FIND_UNUSED)
    runtime.send(report, mailbox)  # the figure is safe now, whatever a probe does
    if not report.final:
        replayer = Replayer(trainer, agree, report.figures["step_ms"] / 1000)
        report.figures |= probe(workload, feed, replayer, job.replays_only)
        report.final = True
        runtime.send(report, mailbox)
    runtime.linger()


def _may_win(job: Job, step_ms: float) -> bool:
    return bool(1000 * job.settings["global_batch"] / step_ms >= job.prune_below)


def _train(trainer: Trainer, feed: Feed, meter: Meter) -> None:
    meter.rhythm = feed.rhythm
    samples = feed.batch_size * trainer.accumulate
    while True:
        wait, first = 0.0, False
        for left in reversed(range(trainer.accumulate)):
            batch, waited, began_epoch = feed.next()
            wait, first = wait + waited, first or began_epoch
            trainer.backward(batch, exchange=not left)
        verdict = meter.step(samples, wait, first, skipped=not trainer.update())
        if verdict is Next.STOP:
            return
        if verdict is Next.DRAIN:
            feed.restart(lambda: meter.clock.wait(meter.clock.mark()))


def _devices(job: Job, seat: Seat) -> list[torch.device]:
    if job.device == "cpu":
        return [torch.device("cpu")]
    runtime.require_cuda()
    visible = list(dict.fromkeys(seat.cards))
    mine = seat.cards if job.settings["strategy"] == "dp" else [seat.cards[int(os.environ["LOCAL_RANK"])]]
    devices = [torch.device("cuda", visible.index(card)) for card in mine]
    torch.cuda.set_device(devices[0])
    return devices


def _join(job: Job, seat: Seat, device: torch.device, mailbox: str) -> Callable[[list[float]], list[float]]:
    """Joins the process group. Returns a function that gives the largest of each number over all ranks."""
    timeout = timedelta(seconds=job.measure.timeout_seconds + 60)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{mailbox}/rendezvous" if seat.nodes == 1 else "env://",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timeout,
    )
    control: Any = dist.new_group(backend="gloo", timeout=timeout)  # on the host, so agreeing never waits for a card

    def agree(numbers: list[float]) -> list[float]:
        tensor = torch.tensor([float(number) for number in numbers], dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, control)
        return tensor.tolist()

    return agree


def _import(job: Job) -> Callable[..., Any]:
    source, _, name = str(job.workload).rpartition(":")
    sys.path.insert(0, job.folder)
    sys.argv = [source]
    try:
        if source.endswith(".py"):
            path = Path(job.folder, source)
            sys.path.insert(0, str(path.parent))
            module_name = f"_workload_{path.stem}" if path.stem in sys.modules else path.stem
            spec = importlib.util.spec_from_file_location(module_name, path)
            assert spec and spec.loader
            module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(source)
    except ImportError as error:
        raise Invalid(f"{source} cannot be imported: {error}. Install what it needs on every node.") from error
    build = getattr(module, name, None)
    if not callable(build):
        raise Invalid(f"{source} has no function '{name}'. Name the one that returns a Workload.")
    try:
        inspect.signature(build).bind(**job.params)
    except TypeError as error:
        raise Invalid(f"params do not fit {name}{inspect.signature(build)}: {error}. Change them to match.") from None
    return build


def _apply_backends(job: Job) -> None:
    torch.backends.cudnn.benchmark = job.settings["cudnn_benchmark"]
    precision.set_tf32(job.settings["precision"])


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
