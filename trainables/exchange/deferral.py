"""Exchanges accumulated gradients once, in the step's last backward pass.

A skipped exchange is owed, and is made up for before anything reads a gradient. Ranks must never differ on that, so
they vote: before each backward pass, and while one is owed, also before a read and before any other collective. A rank
that reads alone therefore meets the others at whichever of those they come to next.
"""

import contextlib
import sys
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.distributed_c10d import all_reduce
from torch.nn.parallel import DistributedDataParallel

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import batches, graph, wrappers
from scalesweep.trainables.training.origins import OURS, owner
from scalesweep.trainables.training.training import Training

AXIS = "no_sync"
_GRAD: Any = torch._C.TensorBase.grad
_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "barrier", "monitored_barrier", "gather", "scatter", "_broadcast_coalesced"),
    *("all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor", "all_to_all"),
    *("all_to_all_single", "all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("new_group", "destroy_process_group"),
)
_EARLY_READS = 3  # that are always borne; after those, one in every four steps


class Deferral:
    def __init__(self, training: Training, patches: Patches) -> None:
        self._training = training
        self._awaiting: Any = None  # the wrapper whose call has had no backward pass yet
        self._owing: Any = None  # the wrapper whose gradients are still this rank's own
        self._reads = Patches()  # while one is owed
        self._passes, self._usual = 0, deque([training.steps.last_backwards], maxlen=2)  # in a step
        self._early_reads, self._was_read = 0, False
        self._stream: Any = None
        self._is_sparse: bool | None = None
        patches.callback(self._before_use, True)
        patches.add(training.steps.around_backward, self._backward)
        patches.add(training.steps.on_step, self._end_step)
        patches.around(DistributedDataParallel, "_post_forward")(self._hold_back)
        for name in _COLLECTIVES:
            patches.around(dist, name)(self._collective)

    def _objection(self, wrapper: Any) -> str | None:
        """All of these are the same on every rank."""
        if len(self._training.wrappers.own) > 1:
            return "several models exchange their gradients"
        if wrapper.find_unused_parameters or wrapper.static_graph:
            return "DDP was made with `find_unused_parameters` or `static_graph`"
        if wrapper._comm_hooks or wrapper._join_config.enable or wrapper.process_group is not dist.group.WORLD:
            return "the script arranges the exchange itself, with a hook, `Join` or a group"
        if self._is_sparse is None:
            self._is_sparse = wrappers.has_sparse_gradients(wrapper)
        if self._is_sparse:
            return "the model has sparse gradients"
        if self._early_reads > _EARLY_READS + self._training.steps.count / 4:
            return "the script reads the gradients between the passes of a step"
        return None

    def _hold_back(self, original: Function, wrapper: Any, output: Any) -> Any:
        """DDP would now be told to exchange. That is put off until the ranks have voted."""
        if is_dynamo_compiling() or not (torch.is_grad_enabled() and wrapper.require_backward_grad_sync):
            return original(wrapper, output)
        if why := self._objection(wrapper):
            self._training.tally.aside(AXIS, why)
            return original(wrapper, output)
        self._awaiting, wrapper.require_backward_grad_sync = wrapper, False
        try:
            return original(wrapper, output)
        finally:  # unlike under `no_sync()`, buffers are still sent before each call
            wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = True

    def _backward(self, inner: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        wrapper = self._awaiting or self._owing
        if wrapper is None or not _reaches(wrapper, tensors, kwargs.get("inputs")):
            return inner(tensors, *args, **kwargs)
        if self._awaiting is None:  # as under the script's own `no_sync()`
            self._before_use(True)
            return inner(tensors, *args, **kwargs)
        self._awaiting, self._passes = None, self._passes + 1
        is_hooked = any(each._post_accumulate_grad_hooks for each in wrapper._module_parameters)
        while (votes := self._vote(wrapper, False, is_hooked or self._passes >= max(self._usual)))[0]:
            self._make_up()
        self._early_reads, self._was_read = self._early_reads + self._was_read, False
        self._release()
        if votes[1]:
            wrapper.reducer.prepare_for_backward([])
            return inner(tensors, *args, **kwargs)
        try:
            return inner(tensors, *args, **kwargs)
        finally:
            self._owing = wrapper
            self._reads.set(nn.Parameter, "grad", property(self._read, self._write, _GRAD.__delete__))
            self._training.tally.acting.add(AXIS)

    def _end_step(self, skipped: bool) -> None:
        self._usual.append(self._passes)
        self._passes, self._was_read = 0, False

    def _release(self) -> None:
        self._owing = None
        self._reads.close()

    def _read(self, weight: Any) -> Any:
        file = sys._getframe(1).f_code.co_filename
        if owner(file) != OURS and "/torch/_subclasses/" not in file:  # the compiler only asks whether there is one
            self._before_use(True)
        return _GRAD.__get__(weight)

    def _write(self, weight: Any, gradient: Any) -> None:
        if owner(sys._getframe(1).f_code.co_filename) != OURS:
            self._before_use(True)
        _GRAD.__set__(weight, gradient)

    def _collective(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and self._owing is not None:
            groups = [each for each in (*args, *kwargs.values()) if isinstance(each, dist.ProcessGroup)]
            if all(each.size() == dist.get_world_size() for each in groups):
                self._before_use(False)
        return original(*args, **kwargs)

    def _before_use(self, is_needed: bool) -> None:
        if self._owing is None:
            return
        try:
            is_needed = self._vote(self._owing, is_needed, False)[0]
        except RuntimeError:  # the others have ended, so the training has too, and no step will use these gradients
            return self._release()
        return self._make_up() if is_needed else None

    def _vote(self, wrapper: Any, *wishes: bool) -> list[bool]:
        """Whether any rank has each wish. On a stream of its own, so that the host need not wait for the kernels."""
        device, apart = wrapper.device, contextlib.nullcontext[Any]()
        if device.type == "cuda":
            self._stream = self._stream or torch.cuda.Stream(device)
            apart = torch.cuda.stream(self._stream)  # type: ignore[assignment]
        with apart:
            all_reduce(votes := torch.tensor(wishes, dtype=torch.int32, device=device), dist.ReduceOp.MAX)
            return list(map(bool, votes.tolist()))

    def _make_up(self) -> None:
        wrapper, self._was_read = self._owing, True
        self._release()
        weights = wrappers.weights(wrapper)
        with torch.inference_mode(False), torch.no_grad():
            for weight, is_used in zip(
                weights, self._vote(wrapper, *(w.grad is not None for w in weights)), strict=True
            ):
                if is_used:
                    weight.grad = own = torch.zeros_like(weight) if weight.grad is None else weight.grad
                    all_reduce(mean := own.contiguous() / dist.get_world_size())
                    own.copy_(mean)


def _reaches(wrapper: Any, losses: Any, inputs: Any) -> bool:
    """Whether a backward pass gives any of the wrapper's weights a gradient. A checkpoint hides those inside it."""
    own = set(map(id, wrapper._module_parameters))
    if inputs:
        return not own.isdisjoint(map(id, batches.tensors(inputs)))
    return any(
        id(getattr(node, "variable", None)) in own or node.name() == "CheckpointFunctionBackward"
        for node in graph.nodes(losses)
    )
