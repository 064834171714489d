"""What DDP would exchange, and when: the gradients in its buckets, in the order in which they become ready."""

import json
from collections.abc import Generator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.timing.clock import Mark

_FIRST_BYTES, _BYTES = 2**20, 25 * 2**20  # DDP's defaults


def synced_norms(run: Run) -> int:
    """The layers that would exchange their statistics on several GPUs."""
    kind = _BatchNorm if run.job.settings["sync_batchnorm"] else torch.nn.SyncBatchNorm
    return sum(isinstance(each, kind) for model in run.trained() for each in model.module.modules())


def measure(run: Run) -> Generator[None, None, str | None]:
    """As JSON: each bucket's MiB, and how many milliseconds before the end of its backward pass it is ready."""
    clock = run.clock
    ready: dict[torch.Tensor, Mark] = {}
    passes: dict[torch.Tensor, tuple[Mark, Mark]] = {}  # with accumulation, only the last one exchanges

    def timed(backward: Function, *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        end = clock.mark()
        passes.update({weight: (mark, end) for weight, mark in ready.items()})
        ready.clear()

    weights = [weight for weight in run.weights() if weight.is_leaf and weight.requires_grad]
    hooks = [each.register_post_accumulate_grad_hook(lambda own: ready.update({own: clock.mark()})) for each in weights]
    with Patches() as patches:
        patches.add(run.steps.around_backward, timed)
        yield
    for hook in hooks:
        hook.remove()
    clock.wait(clock.mark())
    buckets, size = list[list[float]](), 0
    leads = sorted(((clock.between(*marks), weight.nbytes) for weight, marks in passes.items()), reverse=True)
    for number, (lead, own) in enumerate(leads, 1):
        size += own
        if size >= (_BYTES if buckets else _FIRST_BYTES) or number == len(leads):
            buckets.append([round(size / 2**20, 4), round(1000 * lead, 3)])
            size = 0
    return json.dumps(buckets) if buckets else None
