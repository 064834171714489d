"""Ways for several GPUs to train one model, for a workload's loop."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from scalesweep.trainables.vocabulary.job import FIND_UNUSED, Job


def distribute(model: nn.Module, job: Job, devices: list[torch.device]) -> nn.Module:
    """Moves the model to this process's devices and wraps it. On one GPU it stays bare, as in a plain script."""
    strategy, device = job.settings["strategy"], devices[0]
    if job.settings["gpus"] == 1:
        return model.to(device)
    if strategy == "dp":
        return nn.DataParallel(model.to(device), [each.index for each in devices])
    if strategy == "fsdp":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        users = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        for block in _blocks(model):
            if all(users[id(parameter)] == 1 for parameter in block.parameters()):  # tied weights stay with the root
                fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        return model
    ids = [device.index] if device.type == "cuda" else None
    return DistributedDataParallel(model.to(device), ids, find_unused_parameters=FIND_UNUSED in job.modes)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost composite members of lists and sequences: a transformer's layers, a ResNet's blocks."""
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential) and any(True for _ in child.children())
        if listed and not isinstance(child, nn.ModuleList | nn.ModuleDict) and any(True for _ in child.parameters()):
            yield child
        else:
            yield from _blocks(child)


@contextlib.contextmanager
def keep_gradients(model: Any) -> Iterator[None]:
    """Backward passes inside this block exchange no gradients."""
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    elif isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        yield
