"""DDP exchanges gradients in bf16, which halves their bytes and keeps only three digits of each."""

import contextlib
import weakref
from typing import Any

import torch
import torch.distributed as dist

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training import wrappers
from scalesweep.trainables.training.training import Training

_AXIS = "compress_gradients"


def _exchange(group: Any, bucket: Any) -> Any:
    whole = bucket.buffer()
    work: Any = dist.distributed_c10d.all_reduce(whole.div(group.size()).bfloat16(), group=group, async_op=True)
    return work.get_future().then(lambda done: whole.copy_(done.value()[0]))


def install(training: Training, on: bool, patches: Patches) -> None:
    reducers: weakref.WeakKeyDictionary[Any, tuple[Any, bool]] = weakref.WeakKeyDictionary()  # and whether it acts

    def hook(wrapper: Any) -> None:
        """Not when DDP is made, since it takes only one hook, and the script may have its own."""
        if reducers.get(wrapper, (None,))[0] is not wrapper.reducer:
            reducers[wrapper] = wrapper.reducer, False
            is_real = all(each.dtype is torch.float32 for each in wrappers.weights(wrapper))
            if is_real and not wrapper._comm_hooks and not wrappers.has_sparse_gradients(wrapper):
                with contextlib.suppress(RuntimeError):  # it has one of torch's built-in hooks
                    dist._register_comm_hook(wrapper.reducer, wrapper.process_group, _exchange)
                    reducers[wrapper] = wrapper.reducer, True
        if reducers[wrapper][1]:
            training.tally.acting.add(_AXIS)
        else:
            training.tally.aside(_AXIS, "the script has a hook of its own, or its gradients are not dense float32")

    if on:
        training.wrappers.change(patches, lambda module, options: {})  # only a new reducer is rid of a hook
        patches.add(training.wrappers.on_call, hook)


LEVER = Lever(Stage.EXCHANGE, Promise.ALLOWED, install)
