"""Gives a script the true gradient of an activation that its model has handed out.

A lever may hand out a copy: widened from half precision, cut back from a padded length, or made by a recording of the
whole pass. The model's later layers used the original, so `register_hook`, `retain_grad` and `autograd.grad` on the
copy would miss their part.
"""

import contextlib
import inspect
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import batches, graph, rerun

_ORIGINAL = "scalesweep_original"
_GRAD = inspect.signature(torch.autograd.grad)


class Recording:
    """Set as `recording` on an autograd node that stands for a whole pass."""

    def __init__(self, intermediate: Container[int], again: Callable[[], Sequence[Any]]) -> None:
        """`again` makes the node's outputs anew, without the recording. Others depend on the `intermediate` ones."""
        self.intermediate, self._again = intermediate, again
        self.hooks: defaultdict[int, OrderedDict[int, Function]] = defaultdict(OrderedDict)

    def outputs(self) -> Sequence[Any]:
        """With the script's hooks. If there are any, the node's backward pass must go through these."""
        with _outside_vmap():
            outputs = self._again()
        for at, hooks in self.hooks.items():
            for hook in hooks.values():
                outputs[at].register_hook(hook)
        return outputs


def are_batched(seeds: Sequence[Any]) -> bool:
    """Under `is_grads_batched`, as for a Jacobian. No recorded kernel takes such."""
    return any(each is not None and torch._C._functorch.is_legacy_batchedtensor(each) for each in seeds)


@contextlib.contextmanager
def _outside_vmap() -> Iterator[None]:
    """In which nothing random may be drawn."""
    torch._C._vmapmode_increment_nesting()
    depth = torch._C._vmapmode_decrement_nesting()
    for _ in range(depth):
        torch._C._vmapmode_decrement_nesting()
    try:
        yield
    finally:
        for _ in range(depth):
            torch._C._vmapmode_increment_nesting()


def _as_copy_of(original: torch.Tensor, made: torch.Tensor) -> torch.Tensor:
    if made.grad_fn:
        made.grad_fn.metadata[_ORIGINAL] = original  # type: ignore[index]
    return made


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return _as_copy_of(tensor, tensor.float())


def shortened(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """In its last dimension but one."""
    return _as_copy_of(tensor, tensor.narrow(-2, 0, length).clone(memory_format=torch.contiguous_format))


def _lineage(tensor: Any) -> list[Any]:
    """Itself, what it is a copy of, and so on."""
    node = getattr(tensor, "grad_fn", None)
    original = node.metadata.get(_ORIGINAL) if node and node.name().startswith(("ToCopy", "Clone")) else None
    return [tensor] if original is None else [tensor, *_lineage(original)]


def _original(tensor: Any) -> Any:
    return _lineage(tensor)[-1]


def _fitted(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """From a copy's to the original's, or back. That of padding is zero."""
    more = shape[-2] - gradient.shape[-2] if len(shape) > 2 else 0
    return (torch.nn.functional.pad(gradient, (0, 0, 0, more)) if more else gradient).to(dtype)


def among(outputs: Sequence[torch.Tensor]) -> set[int]:
    """The places of those on which another depends."""
    uses = Counter(edge for node in graph.nodes(outputs) for edge in node.next_functions)
    return {
        at
        for at, each in enumerate(outputs)
        if any(own.grad_fn and uses[own.grad_fn, own.output_nr] > (own is not each) for own in _lineage(each))
    }


def _is_recorded(tensor: Any) -> bool:
    recording = getattr(getattr(tensor, "grad_fn", None), "recording", None)
    return recording is not None and tensor.output_nr in recording.intermediate


def _is_copy(tensor: Any) -> bool:
    return _original(tensor) is not tensor or _is_recorded(tensor)


def _register_hook(original: Function, tensor: Any, hook: Function) -> Any:
    if not (_is_copy(tensor) or hasattr(tensor.grad_fn, "recording")):
        return original(tensor, hook)
    own, shape, dtype = _original(tensor), tensor.shape, tensor.dtype

    def adapted(gradient: Any) -> Any:
        """A recording also reports its unused outputs, with None."""
        changed = None if gradient is None else hook(_fitted(gradient, shape, dtype))
        return None if changed is None else _fitted(changed, gradient.shape, gradient.dtype)

    if not _is_recorded(own):
        return original(own, adapted)
    handle = RemovableHandle(hooks := own.grad_fn.recording.hooks[own.output_nr])
    hooks[handle.id] = adapted
    return handle


def _retain_grad(original: Function, tensor: Any) -> None:
    if not _is_copy(tensor):
        return original(tensor)
    weakly, total = weakref.ref(tensor), list[Any]()

    def keep(gradient: torch.Tensor) -> None:
        total[:] = [sum(total, gradient.clone())]
        if (alive := weakly()) is not None:
            alive.grad = total[0]

    tensor.register_hook(keep)
    return None


def _grad(original: Function, *args: Any, **kwargs: Any) -> Any:
    arguments = _GRAD.bind(*args, **kwargs).arguments
    asked = batches.leaves(arguments["inputs"], lambda each: isinstance(each, GradientEdge))
    if not any(map(_is_copy, asked)):
        return original(*args, **kwargs)
    inputs = list(map(_original, asked))
    again = {node: node.recording.outputs() for node in {each.grad_fn for each in inputs if _is_recorded(each)}}
    edges = [GradientEdge(node, at) for node, made in again.items() for at, each in enumerate(made) if _flows(each)]
    found = original(**arguments | {"inputs": inputs + edges, "allow_unused": True, "materialize_grads": False})
    seeds = {edge[:2]: seed for edge, seed in zip(edges, found[len(inputs) :], strict=True)}
    options = {name: arguments.get(name, False) for name in ("create_graph", "is_grads_batched")}

    def whole(tensor: Any, own: Any, gradient: Any) -> Any:
        if _is_recorded(own):
            made = again[own.grad_fn]
            given = [seeds.get((own.grad_fn, at)) for at in range(len(made))]
            (gradient,) = rerun.gradients(made, given, [_original(made[own.output_nr])], retain_graph=True, **options)
        if gradient is None:
            return torch.zeros_like(tensor) if arguments.get("materialize_grads") else None
        return _fitted(gradient, tensor.shape, tensor.dtype) if _is_copy(tensor) else gradient

    return tuple(map(whole, asked, inputs, found))


def _flows(output: Any) -> bool:
    return output is not None and bool(output.requires_grad)


def watch(patches: Patches) -> None:
    def patch(owner: Any, name: str, wrapper: Function) -> None:
        untraced = torch._disable_dynamo(wrapper)
        patches.around(owner, name)(lambda *a, **k: (untraced if is_dynamo_compiling() else wrapper)(*a, **k))

    patch(torch.Tensor, "register_hook", _register_hook)
    patch(torch.Tensor, "retain_grad", _retain_grad)
    patch(torch.autograd, "grad", _grad)
