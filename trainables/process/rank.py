"""One rank of a workload's trial, from a fresh process to its loop."""

import faulthandler
import importlib
import importlib.util
import inspect
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits

from scalesweep.trainables.hooks.trail import Trail
from scalesweep.trainables.live import reporting
from scalesweep.trainables.process.conductor import Conductor
from scalesweep.trainables.vocabulary.job import FIND_UNUSED, Invalid, Job, NodeShare, RankSetup, Relaunch
from scalesweep.trainables.workloads import loop
from scalesweep.trainables.workloads.workload import Workload


def main(setup: RankSetup) -> NoReturn:
    try:
        _run(setup)
    except BaseException as error:
        traceback.print_exc()
        unused = isinstance(error, RuntimeError) and FIND_UNUSED in str(error) and FIND_UNUSED not in setup.job.modes
        reporting.send(reporting.failure(setup.rank, Relaunch(FIND_UNUSED) if unused else error), setup.mailbox)
    reporting.await_kill()


def _run(setup: RankSetup) -> None:
    """Rank and world size come from torchrun's environment variables, which the workload may read too."""
    job, rank, ranks = setup.job, setup.rank, int(os.environ["WORLD_SIZE"])
    if torch.get_num_threads() != (threads := int(os.environ.get("OMP_NUM_THREADS", torch.get_num_threads()))):
        threadpool_limits(threads, "openmp")  # torch.set_num_threads makes a pool that slows each worker's start
    devices = _devices(job, setup.node_share)
    if ranks > 1:
        dist.init_process_group(
            "nccl" if job.device == "cuda" else "gloo",
            init_method=f"file://{setup.mailbox}/rendezvous" if setup.node_share.nodes == 1 else "env://",
            rank=rank,
            world_size=ranks,
            timeout=timedelta(seconds=job.measure.timeout_seconds + 60),
        )
    trail, conductor = Trail(setup), Conductor(setup)
    build = _import(job)
    _seed(0)  # every rank builds the same model and dataset
    workload = build(**job.params)
    if not isinstance(workload, Workload):
        raise Invalid(f"{job.workload} returned a {type(workload).__name__}. Return a scalesweep.trainables.Workload.")
    _seed(1 + rank)
    conductor.run.figures["tokens_per_sample"] = workload.tokens_per_sample
    conductor.watch(trail)
    loop.train(workload, job, devices, rank, ranks)


def _devices(job: Job, node_share: NodeShare) -> list[torch.device]:
    if job.device == "cpu":
        return [torch.device("cpu")]
    reporting.require_cuda()
    visible = list(dict.fromkeys(node_share.cards))
    mine = node_share.cards if job.settings["strategy"] == "dp" else [node_share.cards[int(os.environ["LOCAL_RANK"])]]
    devices = [torch.device("cuda", visible.index(card)) for card in mine]
    torch.cuda.set_device(devices[0])
    return devices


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


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    main(RankSetup.inherited())
