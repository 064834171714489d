"""Trains a single-process script on several GPUs: a copy on each, its models in DDP and its loaders sharded."""

import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from scalesweep.trainables.hooks.patcher import Function, assign
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.training.loaders import Internal
from scalesweep.trainables.training.model import Model
from scalesweep.trainables.vocabulary.job import FIND_UNUSED, Relaunch


def watch(run: Run) -> None:
    run.training.shard = {"rank": run.setup.rank, "world_size": run.job.settings["gpus"]}
    run.flags.append("wrapped_in_ddp")
    run.models.on_new.append(lambda model: _wrap(run, model))
    # Copies that draw their own batches would all draw the same ones.
    run.after_step[1].append(lambda: torch.manual_seed((torch.initial_seed() + run.rank) % 2**63))
    whole: Any = vars(DataLoader)["_index_sampler"].fget

    def sharded(loader: DataLoader[Any]) -> Any:
        if isinstance(loader.dataset, IterableDataset) or isinstance(loader, Internal):
            return whole(loader)
        if getattr(loader.sampler, "generator", False) is None:  # all ranks must shuffle alike
            vars(loader.sampler)["generator"] = torch.Generator().manual_seed(0)
        return _Shard(whole(loader), run.setup.rank, run.job.settings["gpus"])

    assign(DataLoader, "_index_sampler", property(sharded))


class _Shard:
    """Every n-th batch. The last round is filled up from the first, so that all ranks take the same steps."""

    def __init__(self, whole: Any, rank: int, ranks: int) -> None:
        self._whole, self._rank, self._ranks = whole, rank, ranks

    def __len__(self) -> int:
        return math.ceil(len(self._whole) / self._ranks)

    def __iter__(self) -> Iterator[Any]:
        source = iter(self._whole)
        first = turn = list(itertools.islice(source, self._ranks))
        while turn:
            yield (turn + first * self._ranks)[self._rank]
            turn = list(itertools.islice(source, self._ranks))


class _Call(nn.Module):
    def __init__(self, module: nn.Module, call: Function) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def _wrap(run: Run, model: Model) -> None:
    plain, weights, job = model.call, list(model.module.parameters()), run.job
    wrapped: list[DistributedDataParallel] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or not any(weight.requires_grad for weight in weights):
            return plain(*args, **kwargs)
        if not wrapped:
            _join(run)
            # Buffers are not sent at each call: that changes them in place, under a GAN's earlier call.
            options = {"broadcast_buffers": False, "find_unused_parameters": FIND_UNUSED in job.modes}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # the option's successor is not in every torch
                wrapped.append(DistributedDataParallel(_Call(model.module, plain), **options))  # type: ignore[arg-type]
        wrapped[0].require_backward_grad_sync = not _accumulates(run)
        try:
            return wrapped[0](*args, **kwargs)
        except RuntimeError as error:
            if FIND_UNUSED in str(error) and FIND_UNUSED not in job.modes:
                run.abort(Relaunch(FIND_UNUSED))
            raise

    model.call = call


def _accumulates(run: Run) -> bool:
    """Whether more batches will come before the step, as they did in each of the latest steps."""
    counts = {len(sizes) for sizes in itertools.islice(reversed(run.ledger.shapes), 3)}
    if len(run.models.all) > 1 or len(run.iterations.training) > 1 or len(counts) > 1 or len(run.ledger.shapes) < 2:
        return False
    return run.steps.backwards + 1 < min(counts) and run.steps.last_backwards == min(counts)


def _join(run: Run) -> None:
    if not dist.is_initialized():
        node_share, backend = run.setup.node_share, "nccl" if run.job.device == "cuda" else "gloo"
        meeting = (
            f"file://{run.setup.mailbox}/rendezvous"
            if node_share.nodes == 1
            else f"tcp://{node_share.master}:{node_share.port}"
        )
        dist.init_process_group(backend, meeting, rank=run.setup.rank, world_size=run.job.settings["gpus"])
