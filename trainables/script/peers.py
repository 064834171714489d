"""How a script uses several GPUs: as the ranks it was started as, as ranks of its own, or through DataParallel."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from scalesweep.trainables.job import Job, Relaunch, TrialError, Unsupported
from scalesweep.trainables.script import start
from scalesweep.trainables.script.patching import around


class Peers:
    def __init__(self, job: Job, abort: Callable[[TrialError], NoReturn]) -> None:
        self._job = job
        self.cards = 1  # that this process drives
        self._wrapped = False
        self._reduced = 0
        started = int(os.environ.setdefault("SCALESWEEP_FIRST_PROCESS", str(os.getpid())))

        def join(original: Any, *args: Any, **kwargs: Any) -> Any:
            if os.getpid() != started and start.wants_rank_variables(job):
                abort(Relaunch(start.SPAWNS))
            return original(*args, **kwargs)

        for module in (dist, dist.distributed_c10d):
            around(module, "init_process_group")(join)

        @around(torch.nn.DataParallel, "__init__")
        def replicate(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            if job.settings["gpus"] > 1 and not start.starts_alone(job):
                abort(Relaunch(start.ONE_PROCESS))
            original(model, *args, **kwargs)
            self.cards = max(self.cards, len(model.device_ids))

        if job.settings["gpus"] == 1:
            return

        @around(torch.nn.parallel.DistributedDataParallel, "_pre_forward")
        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._wrapped = True
            return original(*args, **kwargs)

        def reduce(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._reduced += max(
                (value.numel() for value in (*args, *kwargs.values()) if torch.is_tensor(value)), default=0
            )
            return original(*args, **kwargs)

        for name in ("all_reduce", "reduce", "reduce_scatter_tensor"):
            around(dist, name)(reduce)

    def check_count(self) -> None:
        gpus = self._job.settings["gpus"]
        if not dist.is_initialized() and gpus > 1 and not start.starts_alone(self._job):
            raise self._copies()
        if (used := self.cards * (dist.get_world_size() if dist.is_initialized() else 1)) != gpus:
            raise Unsupported(
                f"The point has gpus={gpus}, but the script trained on {used}. Pass {{gpus}} in `command`."
            )

    def check_exchange(self, parameters: list[torch.Tensor]) -> None:
        """Reducing a loss or a metric is no exchange of gradients."""
        sharded = any(hasattr(p, "placements") or hasattr(p, "_fsdp_flattened") for p in parameters)
        by_hand = self._reduced >= 2 * sum(parameter.numel() for parameter in parameters)
        if self._job.settings["gpus"] > self.cards and not (self._wrapped or sharded or by_hand):
            raise self._copies()

    def _copies(self) -> Unsupported:
        return Unsupported(
            f"The {self._job.settings['gpus']} copies of the script never exchange gradients, which is not scaling. "
            "Wrap the model in DistributedDataParallel, or sweep only gpus: 1."
        )
