"""Rows that lie on the card, which the script gets as the host tensor that its loader would have given."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function
from scalesweep.trainables.training import batches

_Tensor = torch.Tensor
_OUTLINE = {
    *(_Tensor.size, _Tensor.dim, _Tensor.numel, _Tensor.__len__, _Tensor.is_floating_point, _Tensor.element_size),
    *(getattr(_Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "layout")),
    *(getattr(_Tensor, name).__get__ for name in ("is_nested", "requires_grad", "nbytes")),
}


class Deferred(torch.Tensor):
    """Moving it to the card only gathers the rows there. Any other use first fetches them to the host, once."""

    on_card: Callable[[], torch.Tensor]
    fetched: Callable[[], None]
    on_host: torch.Tensor | None = None
    own: Callable[[], torch.Tensor] | None = None  # the script's very values, if these are only close to them
    shortcuts: Mapping[Function, Function] = {}  # each is tried in its function's place, and may be NotImplemented

    @classmethod
    def of(
        cls,
        shape: Any,
        dtype: torch.dtype,
        gather: Callable[[], torch.Tensor],
        fetched: Callable[[], None] = lambda: None,
    ) -> "Deferred":
        made: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        made.on_card, made.fetched = gather, fetched
        return made

    def as_subclass(self, cls: Any) -> Any:
        """Torch hands this one to neither of the two below."""
        return real(self).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Deferred) and first.on_host is None:
            if function is _Tensor.cuda or (function is _Tensor.to and _names_the_card(args[1:], kwargs)):
                return function(first.on_card(), *args[1:], **kwargs)
            if function is _Tensor.pin_memory:
                return first
            shortcut = None if kwargs else first.shortcuts.get(function)
            if shortcut and (made := shortcut(*args)) is not NotImplemented:
                return made
            if function in _OUTLINE:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
        return function(*batches.map_leaves(real, args), **batches.map_leaves(real, kwargs))

    @classmethod
    def __torch_dispatch__(cls, operator: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what C++ does with it, unseen by the other."""
        return operator(*batches.map_leaves(real, args), **batches.map_leaves(real, kwargs or {}))


def _names_the_card(args: Any, kwargs: Any) -> bool:
    target = args[0] if args else kwargs.get("device")
    return isinstance(target, torch.device | str | int) and torch.device(target).type == "cuda"


def real(leaf: Any) -> Any:
    if isinstance(leaf, slice):
        return slice(real(leaf.start), real(leaf.stop), real(leaf.step))
    if not isinstance(leaf, Deferred):
        return leaf
    if leaf.on_host is None:
        has_gradients = torch.is_grad_enabled()  # leaving inference mode turns them on
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            made = leaf.on_card()
            leaf.on_host = made if made.is_cpu else made.cpu()  # which would take a subclass off
        leaf.fetched()
    return leaf.on_host


def mapped(change: Function, batch: Any) -> Any:
    """Its containers are made anew only if it holds one of these."""
    is_deferred = any(isinstance(leaf, Deferred) for leaf in batches.leaves(batch))
    return batches.map_leaves(change, batch) if is_deferred else batch


def glimpse(leaf: Any) -> Any:
    """The values that the script's own loader would give. It is no use by the script, which would move a cache."""
    if type(leaf) is not Deferred:
        return leaf
    return (leaf.own or leaf.on_card)()
