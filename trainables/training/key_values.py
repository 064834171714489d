"""Makes a Hugging Face block that fills a cache of keys and values a function of its arguments.

A causal model makes that cache by default, even in training. A block that writes to it could not be replayed, and
would be compiled again for each layer's number. So it is given its own layer of the cache alone, and returns that.
"""

import copy
import functools
import sys
import weakref
from typing import Any

from torch.compiler import is_dynamo_compiling

from scalesweep.trainables.hooks.patcher import Function
from scalesweep.trainables.training.model import Call

# Each block's attention, which has its layer's number.
_NUMBERED: weakref.WeakKeyDictionary[Any, weakref.ref[Any] | None] = weakref.WeakKeyDictionary()


class _NeedsAll(Exception):
    """The block does more with the cache than update its own layer."""


class _OneLayer:
    def __init__(self, layer: Any, number: int) -> None:
        self.layer, self.number = layer, number

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # whose `cat` would keep their layout, unlike the script's
            keys, values = keys.contiguous(), values.contiguous()
        elif layer_idx != self.number:
            raise _NeedsAll
        return self.layer.update(keys, values, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Every other method of a cache ends here, since this has none of its attributes."""
        raise AttributeError(name) if name.startswith("__") else _NeedsAll


@functools.cache
def _stand_in(kind: type) -> type:
    return type(kind.__name__, (_OneLayer, kind), {})


def _number(block: Any) -> int | None:
    if block not in _NUMBERED:
        numbered = [each for each in block.modules() if type(getattr(each, "layer_idx", None)) is int]
        is_known = type(block).__module__.startswith("transformers.models.")
        is_one = len({each.layer_idx for each in numbered}) == 1
        _NUMBERED[block] = weakref.ref(numbered[-1]) if is_known and is_one else None
    found = _NUMBERED[block]
    return getattr(found and found(), "layer_idx", None)


def _swapped(args: Any, kwargs: Any, kind: type, new: Any) -> tuple[Any, Any]:
    named = {name: new if type(each) is kind else each for name, each in kwargs.items()}
    return tuple(new if type(each) is kind else each for each in args), named


def _given(args: Any, kwargs: Any, kind: Any) -> list[Any]:
    return [each for each in (*args, *kwargs.values()) if type(each) is kind]


def _returning_its_layer(caches: Any, number: int, inner: Call, block: Any, args: Any, kwargs: Any) -> Any:
    (layer,) = _given(args, kwargs, caches.DynamicLayer)
    cache = _stand_in(caches.DynamicCache)(copy.copy(layer), number)
    output = inner(block, *_swapped(args, kwargs, caches.DynamicLayer, cache))
    if isinstance(output, tuple) and any(each is cache for each in output):
        raise _NeedsAll
    return output, cache.layer


def apart(run: Function, inner: Call, block: Any, args: Any, kwargs: Any) -> Any:
    """`run` is given what to call in place of `inner`, and then a `Call`'s arguments."""
    caches: Any = sys.modules.get("transformers.cache_utils")
    given = _given(args, kwargs, caches.DynamicCache) if hasattr(caches, "DynamicLayer") else []
    if len(given) == 1 and not getattr(given[0], "offloading", True) and (number := _number(block)) is not None:
        layer: Any = given[0].layers[number] if number < len(given[0].layers) else None
        # An empty one with a window hands the block all its tokens too, and only then forgets the early ones.
        slides = type(layer) is getattr(caches, "DynamicSlidingWindowLayer", ()) and not layer.get_seq_length()
        if slides or type(layer) is caches.DynamicLayer:
            own = caches.DynamicLayer() if slides else copy.copy(layer)
            call = functools.partial(_returning_its_layer, caches, number, inner)
            try:
                output, filled = run(call, block, *_swapped(args, kwargs, caches.DynamicCache, own))
            except _NeedsAll:
                _NUMBERED[block] = None
            else:
                if not slides:
                    vars(layer).update(vars(filled))
                elif filled.keys is not None:
                    layer.update(filled.keys, filled.values)
                return output
    return run(inner, block, args, kwargs)
