"""`torch.compile` around each model's training calls, or none at all. Dynamo's own guards watch what it traces.

A model that is mostly one block, repeated, has that compiled once in place of the whole.
"""

import functools
import operator
import os
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, standing
from scalesweep.trainables.training import batches, graph, key_values, rerun
from scalesweep.trainables.training.intermediates import Recording, are_batched
from scalesweep.trainables.training.model import Call, Layer, Model, Order
from scalesweep.trainables.training.tally import StepAside, reason
from scalesweep.trainables.training.training import Training

_AXIS = "compile"
_REPEATED = 4
_RARE, _RECENT = 12, 4  # a new shape is compiled if one came in every so many steps, the last so many times
_MOST_SHAPES = 8  # by when Dynamo has made the sizes variables
_KEPT: weakref.WeakKeyDictionary[Model, "_Compiled"] = weakref.WeakKeyDictionary()


def graphs_compiled() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def is_scripts_own(model: Model) -> bool:
    return bool(model.compiled) or hasattr(model.inner, "_orig_mod")


def _forward(module: Any, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """Those alike in class and in the shapes of their weights, if they hold most of the model's."""
    alike = defaultdict(list)
    for row in (each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)):
        for block in row.children():
            alike[id(row), type(block), tuple(each.shape for each in block.parameters())].append(block)
    blocks = [block for row in alike.values() if len(row) >= _REPEATED for block in row]
    inside = {id(each) for block in blocks for each in block.parameters()}
    return blocks if 2 * len(inside) > len(list(model.parameters())) else []


class _Compiled:
    def __init__(self, model: Model, blocks: set[nn.Module]) -> None:
        self._tally = model.tally
        self.blocks = weakref.WeakSet(blocks)
        self.has_entered = False  # one of them
        self.has_traced = False
        self._shapes: set[Any] = set()  # of the inputs that Dynamo has had
        self._first, self._news = 0, deque[int](maxlen=_RECENT)  # the step that brought the first, and the latest
        # A block that reads its own number is traced for each. Dynamo would stop at the eighth.
        self.limit = torch._dynamo.config.patch(cache_size_limit=8 + 2 * len(blocks))
        # Dynamo counts recompilations by code object, so each model gets its own.
        own = types.FunctionType(_forward.__code__.replace(co_name=f"forward_{id(self)}"), globals())
        self.call = torch.compile(own, backend=self._backend)

    @staticmethod
    def of(model: Model) -> "_Compiled":
        """It outlasts the lever, which a tuning takes out and puts back several times."""
        blocks = {each for each in _blocks(model.inner) if each in model.parts.all}
        if model not in _KEPT or set(_KEPT[model].blocks) != blocks:
            _KEPT[model] = _Compiled(model, blocks)
        return _KEPT[model]

    def is_rare(self, step: int, arguments: Any, is_real: bool) -> bool:
        """A shape that comes once in a while, as an epoch's short last batch does, never repays a compilation."""
        shapes = tuple(each.shape for each in batches.tensors(arguments) if not each.is_nested)
        if shapes in self._shapes or len(self._shapes) >= _MOST_SHAPES:
            return False
        if not self._shapes:
            self._first = step
        elif step not in self._news:
            self._news.append(step)
        is_common = len(self._news) == _RECENT and step - self._news[0] < _RECENT * _RARE
        if step - self._first >= _RARE and not is_common and is_real:  # an audit is to see the compiled code
            return True
        self._shapes.add(shapes)
        return False

    def _backend(self, piece: Any, examples: Sequence[Any]) -> Function:
        from torch._inductor.compile_fx import compile_fx

        self.has_traced = True
        (returned,) = list(piece.graph.nodes)[-1].args
        intermediate = {at for at, each in enumerate(returned) if len(getattr(each, "users", ())) > 1}
        own_masks = {"fallback_random": True}  # for dropout
        with self._tally.preparing():
            fast: Any = compile_fx(piece, examples, config_patches=own_masks)
        device = next((each.device for each in examples if isinstance(each, torch.Tensor)), torch.device("cpu"))
        tally = self._tally

        def run(*inputs: Any) -> Any:
            moment = rerun.Moment(device)
            outputs = fast(*inputs)
            tally.acting.add(_AXIS)
            _keep_a_plain_way(piece, intermediate, inputs, outputs, moment)
            return outputs

        return run

    def of_part(self, part: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
        if module not in self.blocks:
            return inner(module, args, kwargs)
        self.has_entered = True
        return key_values.apart(operator.call, self.call, module, args, kwargs)


def _keep_a_plain_way(piece: Any, intermediate: set[int], inputs: Any, outputs: Any, moment: rerun.Moment) -> None:
    """Compiled gradients cannot be differentiated or batched, and call no activation's hook. The plain piece can."""
    nodes = [getattr(each, "grad_fn", None) for each in outputs]
    node = next((each for each in nodes if each and graph.is_compiled(each)), None)
    if node is None:
        return
    places = {each.output_nr: at for at, each in enumerate(outputs) if nodes[at] is node}
    edges, held, batched = node.next_functions, [inputs], list[Any]()

    def again() -> list[Any]:
        with moment.again():  # on copies of the buffers, which the first run has already updated
            made = piece(
                *(each.clone() if torch.is_tensor(each) and not each.requires_grad else each for each in held[0])
            )
        return [made[places[number]] if number in places else None for number in range(max(places) + 1)]

    node.recording = recording = Recording({number for number, at in places.items() if at in intermediate}, again)

    def hold_back(seeds: Any) -> Any:
        batched[:] = seeds if are_batched(seeds) else ()
        return (None,) * len(batched) or None

    def replace(compiled: Any, seeds: Any) -> Any:
        if torch.is_grad_enabled() or recording.hooks or batched:
            seeds = batched or seeds
            sources = [each for each in held[0] if isinstance(each, torch.Tensor) and each.requires_grad]
            made = recording.outputs()
            given = [None if each is None else seed for each, seed in zip(made, seeds, strict=False)]
            found = rerun.gradients(made, given, sources, create_graph=torch.is_grad_enabled())
            by_edge = {get_gradient_edge(each)[:2]: own for each, own in zip(sources, found, strict=True)}
            compiled = tuple(None if own is None else by_edge.get(at) for at, own in zip(edges, compiled, strict=True))
        if not rerun.is_graph_retained():
            held.clear()
        return compiled

    node.register_prehook(hold_back)
    node.register_hook(replace)


def _call(training: Training, model: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
    if is_scripts_own(model):
        return inner(module, args, kwargs)
    try:
        if module is not model.inner:
            raise StepAside("DataParallel makes new replicas at each step")
        compiled = model.notes.get(_AXIS) or model.notes.setdefault(_AXIS, _Compiled.of(model))
        if compiled.is_rare(training.steps.count, (args, kwargs), model.trains):
            return inner(module, args, kwargs)
        if compiled.blocks:
            with compiled.limit, model.parts.wrapped(compiled.of_part):
                output = inner(module, args, kwargs)
            if not compiled.has_entered:  # they are checkpointed, or called past `__call__`
                compiled.blocks.clear()
                model.tally.is_warming = True
                return output
        else:
            output = compiled.call(module, args, kwargs)
        if not compiled.has_traced:
            model.refuse(_AXIS, "the compiler could trace no part of the model; TORCH_LOGS=graph_breaks says why")
    except (StepAside, torch._dynamo.exc.TorchDynamoException) as error:
        why = reason(error)
    else:
        return output
    output = inner(module, args, kwargs)
    model.refuse(_AXIS, why)
    return output


def install(training: Training, on: bool, patches: Patches) -> None:
    if not on:
        patches.callback(os.environ.pop, "TORCHDYNAMO_DISABLE", None)
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        standing(training, _AXIS, patches)
        return

    @patches.after_import("torch._dynamo")
    def guard_hooks(dynamo: Any) -> None:
        """By default a hook that is added after the first call is never run."""
        patches.enter_context(dynamo.config.patch(skip_nnmodule_hook_guards=False))

    patches.after_import("torch._functorch.config")(lambda config: rerun.keep_saved_tensors(config, patches))
    layer = Layer(_AXIS, Order.COMPILE, functools.partial(_call, training), wraps_parts=True)
    patches.enter_context(training.models.layered(layer))


LEVER = Lever(Stage.MODEL, Promise.ROUNDING, install)
