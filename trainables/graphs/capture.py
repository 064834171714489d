"""One call of a model, and its backward passes, as graphs that autograd can replay."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from scalesweep.trainables.graphs import recorder, recurrent
from scalesweep.trainables.graphs.inspection import inspected
from scalesweep.trainables.graphs.outputs import Outputs
from scalesweep.trainables.graphs.saved import Saved
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.training import batches, chance, graph, rerun
from scalesweep.trainables.training.intermediates import Recording, are_batched
from scalesweep.trainables.training.model import Call, Model, roots
from scalesweep.trainables.training.parts import ENTRY
from scalesweep.trainables.training.reach import is_scalar
from scalesweep.trainables.training.snapshot import WHOLE, Place, Snapshot, value_at
from scalesweep.trainables.training.tally import StepAside

_MOST_BACKWARDS = 4  # graphs of one capture: one for each set of outputs that a loss uses


class WritesOtherwise(Exception):
    """The call that showed what the model writes was not a usual one, as a first call may not be."""


def _refill(nest: Any, tensors: Any) -> Any:
    supply = iter(tensors)
    return batches.map_leaves(lambda leaf: next(supply) if isinstance(leaf, torch.Tensor) else leaf, nest)


@contextlib.contextmanager
def _aliased(module: nn.Module, aliases: dict[int, Any]) -> Iterator[None]:
    """A real weight's gradient node may belong to the default stream, which a capture cannot use."""
    with Patches() as patches:
        for name in ("flatten_parameters", "_update_flat_weights"):  # either would move the aliases
            patches.set(nn.RNNBase, name, lambda _: None)
        for each in module.modules():
            patches.callback(each._parameters.update, dict(each._parameters))
            each._parameters.update({name: aliases.get(id(own), own) for name, own in each._parameters.items()})
            if isinstance(each, nn.RNNBase):
                patches.callback(vars(each).update, _flat_weights=each._flat_weights)
                vars(each)["_flat_weights"] = [aliases.get(id(own), own) for own in each._flat_weights]
        patches.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)  # it would keep a cast weight from one replay for the next
        with recurrent.dropout_apart:
            yield


def _effects(before: Snapshot) -> tuple[list[Place], list[Any]]:
    """Where the call has left tensors, as a hook that collects features does, and what it left in each place."""
    places, values = before.changes(), []
    for holder, key in places:
        if key is not WHOLE:
            value = value_at(holder, key)
        elif isinstance(holder, list) and (was := before.earlier(holder)) is not None:
            value = holder[len(was) :] if list(map(id, holder[: len(was)])) == list(map(id, was)) else None
        else:
            value = None
        if not batches.tensors(value) or len(batches.tensors(value)) < len(batches.leaves(value)):
            what = "state" if key is WHOLE else f"`{key}`"
            raise StepAside(f"the model changes {what} in Python at each call, which a graph would not")
        values.append(value)
    return places, values


class Capture:
    outputs: list[torch.Tensor]
    variables: dict[contextvars.ContextVar[Any], Any]  # that it read, which must have these values at each replay

    def __init__(self, model: Model, inner: Call, arguments: Any, state: Snapshot) -> None:
        """`state` must hold now, and before each replay. Raises StepAside if the call cannot be replayed."""
        module, self._recorder = model.inner, recorder.Recorder(model.device)
        if state.reach.opaque:
            raise StepAside(f"the model uses a {type(state.reach.opaque[0]).__name__}, whose changes cannot be seen")
        self.device, self.user = model.device, lambda: None  # the latter is the replay that awaits its backward pass
        self.is_rerun = False  # for a gradient that it cannot give, so such calls had better run without a graph
        self.model, self.inner, self._layers = weakref.ref(model), inner, model.layers
        self.weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in batches.tensors(arguments)]
        self._arguments = _refill(arguments, self._inputs)
        self.is_given_tensors = not arguments[1] and all(map(torch.is_tensor, arguments[0]))  # and nothing else
        self._kept = [each.data for each in state.placed]  # or a new tensor could come to have an old one's address
        self._backwards: dict[tuple[bool, ...], tuple[Callable[[], None], list[Any], list[Any]] | None] = {}
        self._wanted: list[tuple[bool, ...]] = []
        self._saved = Saved()
        aliases = {id(weight): nn.Parameter(weight.data) for weight in self.weights}
        self._sources = [each for each in (*self._inputs, *aliases.values()) if each.requires_grad]
        with _aliased(module, aliases):
            self._rehearse(module, state)
            with (before := Snapshot(roots(module), self.device.type)).rewinding():
                self._forward = self._recorder.record(functools.partial(self._run, module, before))
        self._lasting = [*self.weights, *state.placed]
        self._handed = Outputs(self.outputs, [*self._inputs, *aliases.values(), *state.placed])
        self.outputs, self.intermediate = self._handed.copied, self._handed.intermediate
        # Hooks and custom functions run in the backward pass, by when the script may have changed what they read.
        self._has_python = "register_hook" in state.reach.called or any(map(graph.is_python, graph.nodes(self.outputs)))
        self.state: Callable[[], Any] = weakref.ref(state)

    def _run(self, module: nn.Module, before: Snapshot) -> None:
        with self._saved.hooks():
            output = self.inner(module, *self._arguments)
        self._places, values = _effects(before)
        self._results = output, values
        self.outputs = batches.tensors(self._results)

    def _rehearse(self, module: nn.Module, state: Snapshot) -> None:
        """First as it is written, to see what it does. Then as it will be recorded, which may compile it."""
        generator, versions = chance.of_device(self.device), [each._version for each in self._inputs]
        known = [*state.placed, *(each for each in state.contents if isinstance(each, torch.Tensor)), *self._inputs]
        given = batches.leaves(self._arguments)
        collecting = [each for each in contextvars.copy_context().values() if isinstance(each, dict | list)]
        before, drawn = Snapshot([*roots(module), *collecting], self.device.type), generator.get_state()
        with before.rewinding(generator), self._recorder.aside():
            with rerun.uncompiled(), inspected(self.device, known) as self.variables:
                self._run(module, before)
            self.draws = not torch.equal(drawn, generator.get_state())
            if not all(
                is_scalar(leaf) or isinstance(leaf, torch.Tensor | type) for leaf in batches.leaves(self._results)
            ):
                raise StepAside("the model returns objects, whose tensors a replay could not renew")
            if any(each.retains_grad for each in self.outputs):
                raise StepAside("the model keeps the gradient of an activation")
            now = list(map(id, batches.leaves(self._arguments)))
            if versions != [each._version for each in self._inputs] or now != list(map(id, given)):
                raise StepAside("the model changes its input in place")
            if not set(map(id, graph.leaves(self.outputs))) <= set(map(id, self._sources)):
                raise StepAside("the model trains a tensor that is not among its parameters")
            if {(id(at), key) for at, key in self._places} != {(id(at), key) for at, key in state.written or ()}:
                raise WritesOtherwise
        for is_last in (False, True):
            with before.rewinding(generator), self._recorder.aside():
                with self._recorder.without_waiting() if is_last else contextlib.nullcontext():
                    self._run(module, before)
                    found = self._differentiate([torch.zeros_like(each) for each in self.outputs])
                if any(each is not None and each.is_sparse for each in found):
                    raise StepAside("the model has sparse gradients")
                if len(_effects(before)[0]) != len(self._places):
                    raise StepAside("the model's backward pass keeps records in Python, which a graph would not")
        self.outputs, self._results = [], (None, [])

    def _differentiate(self, seeds: Sequence[Any]) -> list[Any]:
        with rerun.around_backward(self._layers):
            return rerun.gradients(self.outputs, seeds, self._sources, retain_graph=True)

    def replay(self, arguments: Any, tensors: list[torch.Tensor]) -> Any:
        while self._wanted:
            self._record_backward(self._wanted.pop())
        made = _apply(self, arguments, *tensors, *self.weights) if torch.is_grad_enabled() else self.forward(tensors)
        results = self._handed.results(made, tensors, self._lasting)
        if type(self._results[0]) is torch.Tensor and not self._places:
            return results[0]
        output, values = _refill(self._results, results)
        for (holder, key), value in zip(self._places, values, strict=True):
            if key is WHOLE:
                holder.extend(value)
            else:
                holder[key] = value
        return output

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        for static, tensor in zip(self._inputs, tensors, strict=False):
            static.copy_(tensor)
        self._forward()
        return tuple(output.clone() for output in self.outputs)

    def _record_backward(self, used: tuple[bool, ...]) -> None:
        seeds = [torch.zeros_like(each) if is_used else None for each, is_used in zip(self.outputs, used, strict=True)]
        found: list[Any] = []

        def work() -> None:
            for source, each in zip(self._sources, self._differentiate(seeds), strict=True):
                is_alike = each is None or each.stride() == source.stride()
                found.append(each if is_alike else torch.empty_like(source).copy_(each))

        with contextlib.suppress(Exception):  # such passes then go on as their first did
            self._backwards[used] = self._recorder.record(work), seeds, found

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """A weight that only unused outputs depend on gets no gradient, rather than zeros, as in the plain script."""
        if are_batched(gradients):
            return self._differentiate(gradients)
        used = tuple(each is not None for each in gradients)
        is_as_recorded = not self._has_python or ((state := self.state()) is not None and state.holds())
        if (recorded := self._backwards.get(used)) is None or not is_as_recorded:
            if used not in self._backwards and len(self._backwards) < _MOST_BACKWARDS:
                self._backwards[used] = None
                self._wanted.append(used)
            found = self._differentiate(gradients)  # the replay has left its values in the captured autograd graph
        else:
            replay, seeds, found = recorded
            for seed, gradient in zip(seeds, gradients, strict=True):
                if gradient is not None:
                    seed.copy_(gradient)
            replay()
        present = [each for each in found if each is not None]
        copies = iter(torch._foreach_mul(present, 1) if present else ())
        return [None if each is None else next(copies) for each in found]

    def again(self, arguments: Any, moment: rerun.Moment, state: Snapshot) -> list[torch.Tensor]:
        """A replay's outputs, made without a graph. The script may since have changed the `state` of its call."""
        model, self.is_rerun = self.model(), True
        assert model
        with Patches() as patches:
            patches.enter_context(rerun.around_backward(self._layers))  # a part is outside the levers around it by now
            patches.set(nn.Module, ENTRY, None)  # nor is any of its modules a new model
            if not state.holds():
                patches.enter_context(Snapshot(roots(model.inner), self.device.type).rewinding())
                state.restore()
            before = Snapshot(roots(model.inner), self.device.type)
            with before.rewinding(), moment.again(), recurrent.dropout_apart:
                output = self.inner(model.inner, *arguments)
                return self._handed.picked(batches.tensors((output, _effects(before)[1])))

    def plain_backward(self, context: Any, gradients: Sequence[torch.Tensor | None]) -> list[Any]:
        """For `create_graph=True`, as in a gradient penalty, and for hooks on activations."""
        sources = [each for each in (*batches.tensors(context.arguments), *self.weights) if each.requires_grad]
        outputs = context.recording.outputs()
        with rerun.around_backward(self._layers):
            return rerun.gradients(outputs, gradients, sources, create_graph=torch.is_grad_enabled())


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, capture: Capture, arguments: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.capture, context.arguments, capture.user = capture, arguments, weakref.ref(context)
        moment = rerun.Moment(capture.device, capture.draws)
        again = functools.partial(capture.again, arguments, moment, capture.state())
        context.recording = Recording(capture.intermediate, again)
        outputs = capture.forward(tensors)
        constant = (new for new, own in zip(outputs, capture.outputs, strict=True) if not own.requires_grad)
        context.mark_non_differentiable(*constant)
        context.set_materialize_grads(False)
        context.needs = [each.requires_grad for each in tensors]
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        capture: Capture | None = context.capture
        if capture is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if torch.is_grad_enabled() or context.recording.hooks:
            found = iter(capture.plain_backward(context, gradients))
        else:
            found = iter(capture.backward(gradients))
        if not rerun.is_graph_retained():
            capture.user, context.capture, context.arguments, context.recording = lambda: None, None, None, None
        return None, None, *(next(found) if needs else None for needs in context.needs)


# Past the Python of `Function.apply`, which looks at each weight for the sake of torch.func.
_apply = super(torch.autograd.Function, _Replay).apply
