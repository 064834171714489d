"""How the training uses several GPUs: as the ranks it was started as, as ranks of its own, or through DataParallel."""

import multiprocessing
import os
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from scalesweep.trainables.hooks.patcher import Function, after_import, around
from scalesweep.trainables.live.ledger import Ledger
from scalesweep.trainables.vocabulary.job import (
    ONE_PROCESS,
    SPAWNS,
    WRAPPED,
    RankSetup,
    Relaunch,
    TrialError,
    Unsupported,
)

_BUCKET = 10_000  # numbers; no metric has that many


class Peers:
    def __init__(self, setup: RankSetup, ledger: Ledger, abort: Callable[[TrialError], NoReturn]) -> None:
        self.uses_ddp = self.isolated = False
        self._setup, self._job, self._ledger, self._abort = setup, setup.job, ledger, abort
        self._reduced: Counter[torch.Size] = Counter()
        self._weights: list[torch.Tensor] = []
        self._control: Any = None

    def watch(self) -> None:
        job = self._job

        def join(original: Function, *args: Any, **kwargs: Any) -> Any:
            spawned = multiprocessing.parent_process() or os.environ.get("RANK") != str(self._setup.rank)
            if job.gets_rank_variables and spawned:
                self._abort(Relaunch(SPAWNS))
            return original(*args, **kwargs)

        for module in (dist, dist.distributed_c10d):
            around(module, "init_process_group")(join)
        if job.gets_rank_variables:
            after_import("torch.distributed.launcher.api")(
                lambda api: around(api, "launch_agent")(lambda *_: self._abort(Relaunch(SPAWNS)))
            )

        @around(torch.nn.DataParallel, "__init__")
        def replicate(original: Function, model: Any, *args: Any, **kwargs: Any) -> None:
            if job.settings["gpus"] > 1 and job.gets_rank_variables and not job.workload:
                self._abort(Relaunch(WRAPPED if job.settings["strategy"] == "ddp" else ONE_PROCESS))
            original(model, *args, **kwargs)
            self._ledger.cards = max(self._ledger.cards, len(model.device_ids))

        if job.settings["gpus"] > 1:
            self._watch_exchange()

    def _watch_exchange(self) -> None:
        @around(DistributedDataParallel, "_pre_forward")
        def forward(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
            self.uses_ddp = True
            if self.isolated:
                model.require_backward_grad_sync = False
            return original(model, *args, **kwargs)

        def reduce(original: Function, *args: Any, **kwargs: Any) -> Any:
            tensors = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
            if tensors and not is_dynamo_compiling():
                if self.isolated and self._is_gradient(tensors[-1].shape):
                    return _done() if kwargs.get("async_op") else None
                self._reduced[tensors[-1].shape] += 1
            return original(*args, **kwargs)

        for name in ("all_reduce", "reduce", "reduce_scatter_tensor"):
            around(dist, name)(reduce)

    def check_ranks(self) -> None:
        """Called at the first backward pass, by when a script that knows of ranks has joined them."""
        job = self._job
        if job.settings["gpus"] > 1 and job.gets_rank_variables and not job.workload and not dist.is_initialized():
            self._abort(Relaunch(WRAPPED))

    def join(self) -> int:
        """Called by every rank at its first step. Returns this one's number."""
        gpus, ranks = self._job.settings["gpus"], dist.get_world_size() if dist.is_initialized() else 1
        if (used := self._ledger.cards * ranks) != gpus:
            raise Unsupported(
                f"The point has gpus={gpus}, but the script trained on {used}. Pass {{gpus}} in `command`."
            )
        if ranks == 1:
            return self._setup.rank
        timeout = timedelta(seconds=self._job.measure.timeout_seconds + 60)
        self._control = dist.new_group(backend="gloo", timeout=timeout)  # on the host, so it never waits for a card
        return dist.get_rank()

    def agree(self, numbers: list[float]) -> list[float]:
        """The largest of each number over all ranks."""
        if self._control is None:
            return numbers
        tensor = torch.tensor([float(number) for number in numbers], dtype=torch.float64, device="cpu")
        dist.distributed_c10d.all_reduce(tensor, dist.ReduceOp.MAX, self._control)
        return tensor.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's."""
        if self._control is None:
            return [value]
        values = [None] * self._control.size()
        dist.distributed_c10d.all_gather_object(values, value, self._control)
        return values

    def _is_gradient(self, shape: torch.Size) -> bool:
        """Reducing a loss or a metric is no exchange of gradients."""
        if shape.numel() >= min(_BUCKET, sum(weight.numel() for weight in self._weights)):
            return True
        return shape.numel() > 1 and any(shape == weight.shape for weight in self._weights)

    def strategy(self, weights: list[torch.Tensor]) -> str | None:
        """Raises if the ranks are only copies."""
        self._weights = weights
        if self._job.settings["gpus"] == 1:
            return None
        if self._ledger.cards > 1:
            return "dp"
        if any(hasattr(weight, "placements") or hasattr(weight, "_fsdp_flattened") for weight in weights):
            return "fsdp"
        by_hand = sum(shape.numel() * count for shape, count in self._reduced.items() if self._is_gradient(shape))
        if self.uses_ddp or by_hand >= 2 * sum(weight.numel() for weight in weights):
            return "ddp"
        raise Unsupported(
            f"The {self._job.settings['gpus']} copies of the script never exchange gradients, which is not scaling. "
            "Wrap the model in DistributedDataParallel, or sweep only gpus: 1."
        )


def _done() -> Any:
    future: Any = torch.futures.Future()
    future.set_result(None)
    future.get_future = lambda: future
    return future
