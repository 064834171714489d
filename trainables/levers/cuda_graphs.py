"""Replays each model's forward and backward passes as CUDA graphs. The loss and the optimizer still run in Python."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from scalesweep.trainables import batches
from scalesweep.trainables.attach.models import Model
from scalesweep.trainables.attach.patching import Function, after_import, around
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.capture import Capture, RecordingError
from scalesweep.trainables.job import Edit, Unsupported

_MOST = 8  # captures of one model: one for each shape of input, and for each call that awaits its backward pass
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
            with torch.autocast("cuda", enabled=torch.is_autocast_enabled(), cache_enabled=False):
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
    captures: defaultdict[Any, list[Capture]] = defaultdict(list)
    refused: list[Any] = []
    module, surroundings = model.inner, _surroundings(model.inner)
    weights = dict(module.named_parameters())

    def add(key: Any, plain: Function, call: Any) -> Capture | None:
        """A training that has begun goes on, if it can."""
        count = sum(map(len, captures.values()))
        if key in refused or not _has_room(count + len(refused), model.device):
            return None
        try:
            captures[key].append(Capture(plain, module, weights, call, wary=count > 0))
        except Exception as error:
            if not count or isinstance(error, RecordingError):
                refusal = f"The model cannot be captured as a CUDA graph: {_reason(error)}. Leave cuda_graphs out."
                run.abort(error if isinstance(error, torch.cuda.OutOfMemoryError) else Unsupported(refusal))
            print(f"scalesweep: such calls of the model run without a CUDA graph: {_reason(error)}.", file=sys.stderr)
            refused.append(key)
            return None
        return captures[key][-1]

    def wrap(plain: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not torch.is_grad_enabled() or not model.trainable:
                return plain(*args, **kwargs)
            given = batches.leaves((args, kwargs))
            key = (*map(_signature, given), *kwargs, *surroundings())
            capture = next((each for each in captures.get(key, ()) if each.is_free()), None)
            if capture is None:
                capture = add(key, plain, (args, kwargs))
                if capture and (kwargs or len(captures[key]) > 1 or len(batches.tensors(args)) < len(given)):
                    run.seen.setdefault("needs_our_graphs", set()).add(model)  # torch's helper cannot do these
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
    owners = [vars(each) for each in module.modules() if "training" in vars(each)]  # torch.compile's wrapper has none
    getters = [itemgetter(*(name for name, value in each.items() if isinstance(value, int | float))) for each in owners]
    weights = list(module.parameters())
    unmoved = [each for each in module.modules() if not isinstance(each, torch.nn.RNNBase)]  # those move their own
    placed = [weight for each in unmoved for weight in each.parameters(recurse=False)]
    return lambda: itertools.chain(
        [get(owner) for get, owner in zip(getters, owners, strict=True)],
        map(attrgetter("requires_grad"), weights),
        map(torch.Tensor.data_ptr, placed),
    )


def _reason(error: BaseException) -> str:
    while error.__context__:
        error = error.__context__
    return str(error).strip().partition("\n")[0].rstrip(".")


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
    return leaf if isinstance(leaf, int | float | str | None) else id(leaf)


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    edits = []
    for model, name in sites.models():
        if model in run.seen.get("needs_our_graphs", ()):
            return []
        inner = model.inner_name(name)
        edits += sites.replacing_forward(model, inner, _PASTE, f"use_cuda_graphs({inner})")
    return edits
