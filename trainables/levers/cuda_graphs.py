"""Replays each model's forward and backward passes as CUDA graphs. The loss and the optimizer still run in Python."""

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.stateless import _reparametrize_module

from scalesweep.trainables import batches, chance
from scalesweep.trainables.attach.models import Model
from scalesweep.trainables.attach.patching import Function, after_import, around
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit, Unsupported

_MOST = 8  # captures of one model: one for each shape of input, and for each call that awaits its backward pass
_STATE = int | float | list | torch.Tensor
_PASTE = """\
def use_cuda_graphs(model):  # for the input shapes of its first training call
    from torch.utils._pytree import tree_map_only
    eager, graphs = model.forward, {}
    def forward(*inputs):
        if not (model.training and torch.is_grad_enabled()):
            return eager(*inputs)
        key = str(tree_map_only(torch.Tensor, lambda x: (x.shape, x.requires_grad), inputs))
        if not graphs:
            model.forward, samples = eager, tree_map_only(torch.Tensor, torch.clone, inputs)
            graphs[key] = torch.cuda.make_graphed_callables(model, samples, allow_unused_input=True).forward
            model.forward = forward
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.register_hook(torch.clone)  # or the next replay would overwrite its gradient
        return graphs.get(key, eager)(*inputs)
    model.forward = forward"""


def watch(run: Run) -> None:
    if run.job.device != "cuda":
        return

    @around(torch.cuda.CUDAGraph, "replay")
    def replay(original: Function, graph: Any) -> None:
        run.seen.setdefault("graphed_steps", set()).add(run.passes.steps + len(run.steps.cruised))
        original(graph)


def apply(run: Run, on: bool) -> None:
    if on:
        # A capture keeps its autograd graph, which compiled code that reuses saved tensors would refuse.
        after_import("torch._functorch.config")(lambda config: setattr(config, "donated_buffer", False))
        run.models.on_new.append(lambda model: _capture_calls(run, model))


def observe(run: Run) -> bool:
    return len(run.seen.get("graphed_steps", ())) > run.passes.steps / 2


def _capture_calls(run: Run, model: Model) -> None:
    captures: defaultdict[Any, list[_Capture]] = defaultdict(list)
    module, surroundings = model.inner, _surroundings(model.inner)
    weights = dict(module.named_parameters())

    def wrap(plain: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not torch.is_grad_enabled() or not model.trainable:
                return plain(*args, **kwargs)
            given = batches.leaves((args, kwargs))
            key = (*map(_signature, given), *kwargs, *surroundings())
            capture = next((each for each in captures.get(key, ()) if each.is_free()), None)
            if capture is None and _has_room(sum(map(len, captures.values())), model.device):
                if kwargs or captures[key] or len(batches.tensors(args)) < len(given):
                    run.seen.setdefault("needs_our_graphs", set()).add(model)  # torch's helper cannot do these
                try:
                    captures[key].append(capture := _Capture(plain, module, weights, (args, kwargs)))
                except Exception as error:
                    run.abort(error if isinstance(error, torch.cuda.OutOfMemoryError) else _refusal(error))
            return capture.replay(given) if capture else plain(*args, **kwargs)

        return call

    model.wrap_inner(wrap)
    model.is_opaque = True


def _has_room(count: int, device: torch.device) -> bool:
    """Each capture keeps its memory. After another, a call that is not captured must still fit."""
    if count == 0 or count >= _MOST:
        return count == 0
    return bool(3 * torch.cuda.memory_reserved(device) < torch.cuda.get_device_properties(device).total_memory)


def _surroundings(module: torch.nn.Module) -> Callable[[], Iterator[Any]]:
    """What a graph would freeze, and the script may change between calls: modes, rates, and where the weights lie."""
    owners = [vars(each) for each in module.modules()]
    getters = [itemgetter(*(name for name, value in each.items() if isinstance(value, int | float))) for each in owners]
    weights = list(module.parameters())
    unmoved = [each for each in module.modules() if not isinstance(each, torch.nn.RNNBase)]  # those move their own
    placed = [weight for each in unmoved for weight in each.parameters(recurse=False)]
    return lambda: itertools.chain(
        [get(owner) for get, owner in zip(getters, owners, strict=True)],
        map(attrgetter("requires_grad"), weights),
        map(torch.Tensor.data_ptr, placed),
    )


def _python_state(module: torch.nn.Module) -> list[Any]:
    """What a forward pass may change in Python, which a replay would not."""
    values = [value for each in module.modules() for value in (*vars(each).values(), *each._buffers.values())]
    return [len(each) if isinstance(each, list) else each for each in values if isinstance(each, _STATE)]


def _refusal(error: BaseException) -> Unsupported:
    while error.__context__:
        error = error.__context__
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return Unsupported(f"The model cannot be captured as a CUDA graph: {reason}. Leave cuda_graphs out.")


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
    return leaf if isinstance(leaf, int | float | str | None) else id(leaf)


def _refill(nest: Any, tensors: Any) -> Any:
    supply = iter(tensors)
    return batches.map_leaves(lambda leaf: next(supply) if isinstance(leaf, torch.Tensor) else leaf, nest)


@contextlib.contextmanager
def _without_trace(module: torch.nn.Module) -> Iterator[None]:
    """The rehearsals must not count in running statistics, nor leave cast weights in autocast's cache."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    yield
    torch.set_autocast_cache_enabled(cached)
    for buffer, before in buffers:
        buffer.data.copy_(before)


class _Capture:
    def __init__(self, plain: Function, module: torch.nn.Module, weights: dict[str, Any], call: Any) -> None:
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
                self._rehearse(plain, module, args, kwargs)
            torch.cuda.synchronize()
            options: dict[str, Any] = {
                "stream": stream,
                "capture_error_mode": "thread_local",
            }  # a loader pins
            with torch.cuda.graph(self.forward, **options):
                self._run_forward(plain, args, kwargs)
            with torch.cuda.graph(self.backward, self.forward.pool(), **options):
                self._run_backward()
        # A recurrent layer moves its weights into one block, and so away from the real ones.
        self.moved = [(aliases[name], each) for name, each in weights.items() if not aliases[name].is_set_to(each)]

    def _rehearse(self, plain: Function, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        for _ in range(3):  # the last is judged, since the first may compile, or set things up
            drawn, state = chance.states(), _python_state(module)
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
    def forward(context: Any, capture: _Capture, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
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
        capture: _Capture = context.capture
        for seed, gradient in zip(capture.seeds, gradients, strict=True):
            if seed is not None and gradient is not None:  # the forward graph has zeroed the others
                seed.copy_(gradient)
        capture.backward.replay()
        capture.user = lambda: None
        copies = iter(torch._foreach_mul([each for each in capture.gradients if each is not None], 1))
        found = iter([None if each is None else next(copies) for each in capture.gradients])
        return None, *(next(found) if each.requires_grad else None for each in (*capture.inputs, *capture.weights))


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    edits = []
    for model, name in sites.models():
        if model in run.seen.get("needs_our_graphs", ()):
            return []
        inner = model.inner_name(name)
        edits += sites.replacing_forward(model, inner, _PASTE, f"use_cuda_graphs({inner})")
    return edits
