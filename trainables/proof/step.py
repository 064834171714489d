"""One real call of a model, run again with and without levers from the same weights, batch and random state."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.proof import portion, residuals
from scalesweep.trainables.proof.distance import Results, require_alike
from scalesweep.trainables.proof.operators import Diverged, Operators
from scalesweep.trainables.training import batches, rerun
from scalesweep.trainables.training.intermediates import are_batched
from scalesweep.trainables.training.model import Layer, Model, Order, roots
from scalesweep.trainables.training.reach import VIEW_AS_TYPE, is_scalar
from scalesweep.trainables.training.snapshot import Snapshot, tensors_at
from scalesweep.trainables.training.tally import StepAside

_register_hook = torch.Tensor.register_hook  # as it is before any lever, which would take ours for the script's
_BITS = 10  # TF32's, which convolutions use anyway; the finest yardstick
_WARMING = 16  # calls; three for the model, and for each level of parts that it is split into
_OF_THE_LOSS = 0.25  # errors of the outputs that sum to this much add 1.5% to a squared error
_MOST_SORTED = 2**26  # elements of an output. A larger one holds a vocabulary's logits


class _Iteration(NamedTuple):
    outputs: Results
    gradients: Results
    buffers: Results  # what the call added to each
    halves: int  # tensors in half precision that it left where the script can find them
    layouts: list[Any]  # of those that it left there, and of its outputs


class Step:
    def __init__(self, model: Model, args: Any, kwargs: Any) -> None:
        """Make it just before the real call."""
        self.model = model
        self.seeds: list[torch.Tensor | None] = []  # what the script's own loss sends back to each output
        self.residuals: list[residuals.Residual] = []  # of that loss
        self._arguments, self._moment = batches.copied((args, kwargs)), rerun.Moment(model.device)
        self._earlier, model.first_arguments = model.first_arguments, ()

    def listen(self, output: Any) -> None:
        def note(seeds: list[Any], at: int, gradient: torch.Tensor | None) -> None:
            if gradient is not None and not are_batched([gradient]):
                seeds[at] = gradient.detach().clone()

        tensors = batches.reachable_tensors(output)
        self.seeds += [None] * len(tensors)
        for at, tensor in enumerate(tensors):
            if tensor.grad_fn:
                _register_hook(tensor, functools.partial(note, self.seeds, at))
                residuals.mark(tensor, (id(self), at))

    def is_complete(self) -> bool:
        return any(seed is not None for seed in self.seeds)

    def compare(self, layers: Sequence[Layer], left: float | None) -> float:
        """Returns the gradient's relative error. Raises StepAside if the layers change more than its rounding.

        `left` is how far the loss has still to fall.
        """
        if (state := self.model.state) and state.reach.has_iterator and "next" in state.reach.users_names:
            raise StepAside("the model takes values from an iterator, which cannot be put back")
        if state and (named := state.reach.users_names & _raw_reads(layers)):  # its branch may not be taken now
            raise StepAside(f"the model's code names `{min(named)}`, and so may read an activation's raw memory")
        eager = [layer for layer in layers if not layer.is_frozen]
        has_halves = self._moment.autocast or any(each.element_size() < 4 for each in self.model.inner.parameters())
        bits = min([7 if has_halves else _BITS, *(layer.bits for layer in layers if layer.bits)])
        errors = [self._compare_eager(eager, bits, left)] if eager else []
        if len(eager) < len(layers):
            errors.append(self._compare_frozen(eager, layers, bits))
        return max(errors)

    def _compare_eager(self, layers: Sequence[Layer], bits: int, left: float | None) -> float:
        found = self._run(layers, counted := Operators(), backward=False)
        if not self.model.has_peers and (rows := portion.rows(self._arguments, counted.size)):
            with contextlib.suppress(Exception):  # the whole batch then has the last word
                with portion.saving_nothing():
                    own, usual = (self._run([], Operators(each), backward=False) for each in (None, bits))
                self._require_outputs(layers, own, found, usual, left)
                return self._compare_portion(layers, bits, *rows)
        own = self._run([], Operators(record=(record := list[Any]())))
        self._require_outputs(layers, own, found, self._run([], Operators(bits), backward=False), left)
        return self._compare_gradients(layers, bits, own, record)

    def _compare_portion(self, layers: Sequence[Layer], bits: int, kept: int, whole: int) -> float:
        few = copy.copy(self)
        few._arguments, few.seeds = portion.cut((self._arguments, self.seeds), kept, whole)
        with portion.without_search():
            with portion.Bounds():
                few._run([], Operators(), backward=False)
            own = few._run([], Operators(record=(record := list[Any]())))
            if _nonzero(few.seeds) < _nonzero(self.seeds) or not _nonzero(own.gradients.values()):
                raise StepAside("the first samples take no part in the loss")
            return few._compare_gradients(layers, bits, own, record)

    def _require_outputs(
        self, layers: Sequence[Layer], own: _Iteration, found: _Iteration, usual: _Iteration, left: float | None
    ) -> None:
        if found.halves > own.halves:
            raise StepAside("the model hands activations to the script's own code, which expects its own precision")
        if found.layouts != own.layouts and any(layer.order is Order.LAYOUT for layer in layers):
            raise StepAside("the model hands a part of an activation to the script, whose views need its own layout")
        require_alike(own.outputs, found.outputs, usual.outputs)
        self._require_resolution(own.outputs, found.outputs, left)

    def _compare_gradients(self, layers: Sequence[Layer], bits: int, own: _Iteration, record: list[Any]) -> float:
        try:
            found, usual = self._run(layers, Operators(follow=record)), self._run([], Operators(bits, follow=record))
        except Diverged:
            found, usual = self._run(layers, Operators()), self._run([], Operators(bits))
        require_alike(own.buffers, found.buffers, usual.buffers, norms=False)
        return require_alike(own.gradients, found.gradients, usual.gradients)

    def _compare_frozen(self, eager: Sequence[Layer], layers: Sequence[Layer], bits: int) -> float:
        """A recording cannot be followed layer by layer, so it is compared with the pass that it stands for."""
        is_compiled = any(layer.order is Order.COMPILE for layer in layers)
        # A graph is captured over its first few calls. Those get an earlier batch, so that a stale one shows.
        # One that was made up might hold a bad index, which on a card ends the process.
        other = self._earlier if _outline(self._earlier) == _outline(self._arguments) else self._arguments
        (tally := self.model.tally).acting.clear()
        for _ in range(_WARMING):
            tally.is_warming = False
            self._run(layers, backward=False, arguments=other)
            if not tally.is_warming:
                break
        if not any(layer.is_frozen and layer.axis in self.model.tally.acting for layer in layers):
            return 0.0  # it has stepped aside
        self._run(layers, arguments=other)
        found = self._run(layers)
        drawing = [*eager, *(layer.like for layer in layers if layer.like and layer.axis in self.model.tally.acting)]
        if not is_compiled:  # a graph runs the very same kernels, those too that the script has compiled
            return self._require_all_alike(self._run(drawing), found, self._run(drawing))
        rounding = functools.partial(Operators, bits, draws=True)
        own, usual = self._run(drawing, Operators(draws=True)), self._run(drawing, rounding())
        with contextlib.suppress(StepAside):
            return self._require_all_alike(own, found, usual)
        if any(layer.order is Order.GRAPHS for layer in layers):  # the compiler's leeway is not theirs
            recorded = [*drawing, *(layer for layer in layers if layer.order is Order.COMPILE)]
            self._require_all_alike(self._run(recorded), found, self._run(recorded))
        return self._require_all_alike(own, found, self._as_a_compiler_might(drawing, rounding))

    def _as_a_compiler_might(self, layers: Sequence[Layer], rounding: Callable[[], Operators]) -> _Iteration:
        """It may lay a tensor out anew, and so give it other dropout masks, as another seed would.

        It also rounds less often than a pass in half precision, which the yardstick's rounding leaves as it is.
        """
        full = copy.copy(self)
        full._moment = copy.copy(self._moment)
        full._moment.autocast = None
        try:
            return full._run([layer for layer in layers if not layer.bits], rounding(), reseed=True)
        except RuntimeError:  # the inputs are in half precision, or the card is too full
            return self._run(layers, rounding(), reseed=True)

    def _require_all_alike(self, own: _Iteration, found: _Iteration, usual: _Iteration) -> float:
        require_alike(own.outputs, found.outputs, usual.outputs)
        require_alike(own.buffers, found.buffers, usual.buffers, norms=False)
        return require_alike(own.gradients, found.gradients, usual.gradients)

    def _require_resolution(self, own: Results, found: Results, left: float | None) -> None:
        """Rounding that is small beside the outputs may be large beside what is left for them to learn."""
        moves = [
            ((id(self), at), seed, b - a)
            for at, (seed, a, b) in enumerate(zip(self.seeds, own.values(), found.values(), strict=False))
            if seed is not None and a is not None and b is not None and seed.shape == a.shape == b.shape
        ]
        shares = [sum(float((seed * move).abs().nansum()) for _, seed, move in moves) / left] if left else []
        moves = [each for each in moves if each[1].numel() <= _MOST_SORTED]
        for residual in self.residuals:
            if part := residual.left():
                own_moves = (residual.part_of(name, seed) * move for name, seed, move in moves)
                shares.append(sum(float(each.abs().nansum()) for each in own_moves) / part)
        if (share := max(shares, default=0)) > _OF_THE_LOSS:
            raise StepAside(f"the outputs need their resolution: rounding is {share:.0%} of what is left to learn")

    def _run(
        self,
        layers: Sequence[Layer],
        mode: Operators | None = None,
        backward: bool = True,
        reseed: bool = False,
        arguments: Any = None,
    ) -> _Iteration:
        model, module = self.model, self.model.inner
        state, leaves = Snapshot(roots(module), model.device.type), batches.copied(arguments or self._arguments)
        args, kwargs = batches.map_leaves(_writable, leaves)
        sources = {f"the gradient of {name}": each for name, each in module.named_parameters()}
        sources |= {f"the gradient of input {at + 1}": each for at, each in enumerate(batches.tensors(leaves))}
        sources = {name: each for name, each in sources.items() if each.requires_grad}
        before = {name: each.clone() for name, each in module.named_buffers() if each.is_floating_point()}
        with state.rewinding(self._moment.generator), self._moment.again(), Patches() as patches:
            if reseed:
                self._moment.generator.manual_seed(self._moment.generator.initial_seed() // 2 + 1)
            if mode:
                patches.enter_context(rerun.uncompiled())
                mode.reach_checkpoints(patches)
            with mode or contextlib.nullcontext():
                outputs = batches.reachable_tensors(model.chain(layers)(module, args, kwargs))
            if model.state and model.state.written is None:
                model.state.settle()
            found = self._backward(layers, outputs, list(sources.values())) if backward else []
            now, left = dict(module.named_buffers()), tensors_at(state.changes())
            return _Iteration(
                {
                    f"output {at + 1}": each.detach().clone() if _is_real(each) else None
                    for at, each in enumerate(outputs)
                },
                dict(zip(sources, found, strict=False)),
                {
                    f"the change of {name}": now[name] - was
                    for name, was in before.items()
                    if _is_like(now.get(name), was)
                },
                sum(each.dtype in (torch.float16, torch.bfloat16) for each in left),
                sorted(_layout(each) for each in (*outputs, *left) if each.layout is torch.strided),
            )

    def _backward(self, layers: Sequence[Layer], outputs: Any, sources: Any) -> list[Any]:
        rescale = next((layer.loss_scale for layer in layers if layer.loss_scale), lambda overflowed: 1.0)
        scale = rescale(False)
        while True:
            seeds = [None if seed is None else seed * scale for seed in self.seeds]
            with rerun.around_backward(layers):
                found = rerun.gradients(outputs, seeds, sources, retain_graph=scale > 1)
            if scale <= 1 or all(each.to_dense().isfinite().all() for each in found if each is not None):
                return [each if each is None or scale == 1 else each / scale for each in found]
            scale = rescale(True)


def _raw_reads(layers: Sequence[Layer]) -> set[str]:
    """The methods that would show what these do to an activation's layout or type."""
    found = set[str]()
    if any(layer.axis == "channels_last" for layer in layers):
        found |= {"data_ptr", "untyped_storage", "as_strided", "as_strided_"}
    if any(layer.order is Order.PRECISION and layer.learn for layer in layers):  # TF32 has nothing to learn
        found |= {"data_ptr", "untyped_storage", VIEW_AS_TYPE}
    return found


def _nonzero(tensors: Iterable[torch.Tensor | None]) -> int:
    return sum(bool(each.to_dense().abs().sum() > 0) for each in tensors if each is not None)


def _outline(arguments: Any) -> list[Any]:
    return [
        (each.shape, each.dtype, each.requires_grad) if type(each) is torch.Tensor else is_scalar(each) and (each,)
        for each in batches.leaves(arguments)
    ]


def _writable(leaf: Any) -> Any:
    """A model may change its input in place, which a leaf forbids."""
    return leaf.clone() if isinstance(leaf, torch.Tensor) and leaf.requires_grad else leaf


def _is_real(tensor: torch.Tensor) -> bool:
    """Indices, such as the best class, may flip at any rounding."""
    return tensor.is_floating_point() or tensor.is_complex()


def _is_like(now: torch.Tensor | None, before: torch.Tensor) -> bool:
    return now is not None and now.shape == before.shape


def _layout(tensor: torch.Tensor) -> list[int]:
    """Its dimensions in the order in which they lie in memory."""
    return (
        [] if tensor.is_nested else sorted((at for at, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)
    )
