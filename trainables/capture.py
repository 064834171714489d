"""One call of a model and its backward pass, as a pair of CUDA graphs that autograd can replay."""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.utils.stateless import _reparametrize_module

from scalesweep.trainables import batches, chance
from scalesweep.trainables.attach.patching import Function

_STATE = int | float | list | torch.Tensor


class RecordingError(Exception):
    """CUDA was already recording, which leaves its random generator unusable. Any earlier failure does no harm."""


def _python_state(module: torch.nn.Module) -> list[Any]:
    """What a forward pass may change in Python, which a replay would not."""
    values = [value for each in module.modules() for value in (*vars(each).values(), *each._buffers.values())]
    return [len(each) if isinstance(each, list) else each for each in values if isinstance(each, _STATE)]


def _refill(nest: Any, tensors: Any) -> Any:
    supply = iter(tensors)
    return batches.map_leaves(lambda leaf: next(supply) if isinstance(leaf, torch.Tensor) else leaf, nest)


@contextlib.contextmanager
def _without_trace(module: torch.nn.Module) -> Iterator[None]:
    """The rehearsals must not count in running statistics, nor leave cast weights in autocast's cache."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    cached = torch.is_autocast_cache_enabled()
    attributes = [(vars(each), dict(vars(each))) for each in module.modules()]
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    except Exception:
        for now, earlier in attributes:
            now.update(earlier)
        raise
    finally:
        torch.set_autocast_cache_enabled(cached)
        torch.cuda.synchronize()  # a rehearsal that failed may still be running on its own stream
        for buffer, before in buffers:
            buffer.data.copy_(before)


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as said:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(each.message) for each in said):
        raise ValueError("it waits for the card, as `.item()` does")


class Capture:
    def __init__(
        self, plain: Function, module: torch.nn.Module, weights: dict[str, Any], call: Any, wary: bool
    ) -> None:
        """If `wary`, any wait for the card refuses the call before it is recorded, though it be another thread's."""
        if not all(tensor.is_cuda for tensor in batches.tensors(call)):
            raise ValueError("one of its inputs is on the CPU")
        self.inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in batches.tensors(call)]
        self.weights = [weight for weight in weights.values() if weight.requires_grad]
        self.user: Any = lambda: None
        args, kwargs = _refill(call, self.inputs)
        # Aliases, since a real weight's gradient node may belong to the default stream, which a capture cannot use.
        aliases: dict[str, torch.Tensor] = {
            name: torch.nn.Parameter(each.detach(), each.requires_grad) for name, each in weights.items()
        }
        self.sources = [each for each in (*self.inputs, *aliases.values()) if each.requires_grad]
        self.forward, self.backward, stream = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with _without_trace(module), _reparametrize_module(module, aliases, tie_weights=True):
            with torch.cuda.stream(stream):
                self._rehearse(plain, module, args, kwargs, wary)
            torch.cuda.synchronize()
            options: dict[str, Any] = {"stream": stream, "capture_error_mode": "thread_local"}  # a loader pins
            try:
                with torch.cuda.graph(self.forward, **options):
                    self._run_forward(plain, args, kwargs)
                with torch.cuda.graph(self.backward, self.forward.pool(), **options):
                    self._run_backward()
            except torch.cuda.OutOfMemoryError:  # which ends the recording in good order
                raise
            except Exception as error:
                raise RecordingError from error
        # A recurrent layer moves its weights into one block, and so away from the real ones.
        self.moved = [(aliases[name], each) for name, each in weights.items() if not aliases[name].is_set_to(each)]

    def _rehearse(self, plain: Function, module: torch.nn.Module, args: Any, kwargs: Any, wary: bool) -> None:
        for is_last in (False, False, True):  # the last is judged, since the first may compile, or set things up
            drawn, state = chance.states(), _python_state(module)
            with _without_waiting() if wary and is_last else contextlib.nullcontext():
                self._run_forward(plain, args, kwargs)
                self._run_backward()
        if chance.states() != drawn:
            raise ValueError("it draws random numbers on the CPU, which a graph would freeze")
        for before, now in itertools.zip_longest(state, _python_state(module)):
            if before is not now and (torch.is_tensor(now) or torch.is_tensor(before) or before != now):
                raise ValueError("its forward pass changes its own attributes, which a graph would not")

    def _run_forward(self, plain: Function, args: Any, kwargs: Any) -> None:
        self.result = plain(*args, **kwargs)
        self.outputs = batches.tensors(self.result)
        self.seeds = [torch.zeros_like(each) if each.requires_grad else None for each in self.outputs]

    def _run_backward(self) -> None:
        pairs = [(output, seed) for output, seed in zip(self.outputs, self.seeds, strict=True) if seed is not None]
        outputs, seeds = zip(*pairs, strict=True)
        with torch.autocast("cuda", enabled=False):
            self.gradients = torch.autograd.grad(outputs, self.sources, seeds, retain_graph=True, allow_unused=True)

    def is_free(self) -> bool:
        return self.user() is None

    def replay(self, given: list[Any]) -> Any:
        tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
        return _refill(self.result, _Replay.apply(self, *tensors, *self.weights))


class _Replay(torch.autograd.Function):
    """Hands out copies only, since the next replay overwrites a graph's own tensors."""

    @staticmethod
    def forward(context: Any, capture: Capture, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.capture, capture.user = capture, weakref.ref(context)
        for static, tensor in (*zip(capture.inputs, tensors, strict=False), *capture.moved):
            static.copy_(tensor)
        capture.forward.replay()
        outputs = tuple(output.clone() for output in capture.outputs)
        context.mark_non_differentiable(
            *(out for out, seed in zip(outputs, capture.seeds, strict=True) if seed is None)
        )
        context.set_materialize_grads(False)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        capture: Capture = context.capture
        for seed, gradient in zip(capture.seeds, gradients, strict=True):
            if seed is not None and gradient is not None:  # the forward graph has zeroed the others
                seed.copy_(gradient)
        capture.backward.replay()
        capture.user = lambda: None
        copies = iter(torch._foreach_mul([each for each in capture.gradients if each is not None], 1))
        found = iter([None if each is None else next(copies) for each in capture.gradients])
        return None, *(next(found) if each.requires_grad else None for each in (*capture.inputs, *capture.weights))
