"""The script's own `torch.autocast` regions."""

import linecache
import re
import sys
import threading
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from scalesweep.trainables.arithmetic.heads import widened
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import batches
from scalesweep.trainables.training.origins import OURS, owner

_MODE = "_scalesweep_open"  # on a region, for each time that it has been entered


class _Widening(TorchFunctionMode):
    """A region that turns autocast off counts on float32 inputs, which earlier layers no longer give it."""

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        writes = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        first = args[:1] if writes else ()
        return function(
            *first, *batches.map_leaves(widened, args[len(first) :]), **batches.map_leaves(widened, kwargs or {})
        )


def _is_a_flag() -> bool:
    """Whether the script wrote `enabled=use_amp`. That offers autocast, whereas `enabled=False` forbids it."""
    frame: Any = sys._getframe()
    while frame and (owner(file := frame.f_code.co_filename) == OURS or "/amp/" in file):
        frame = frame.f_back
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :][:4] if frame else []
    return bool(re.search(r"enabled *= *(?!False\b)\w", "".join(lines).partition(":\n")[0]))


def _is_compilers(frame: Any) -> bool:
    return frame.f_code.co_name == "_enter_autocast" or "/torch/_" in frame.f_code.co_filename


class Regions(threading.local):
    forbidding = 0  # regions that are open, and turn autocast off
    is_inside = False  # a call that runs under our autocast

    def watch(self, patches: Patches, device_type: str, dtype: torch.dtype | None, overrules: bool) -> None:
        """If it `overrules`, the script's half-precision training takes `dtype`. Evaluation is left as it is."""

        @patches.around(torch.autocast, "__init__")
        def construct(original: Function, region: Any, *args: Any, **kwargs: Any) -> None:
            original(region, *args, **kwargs)
            if not is_dynamo_compiling():
                region.is_a_flag = not region._enabled and _is_a_flag()

        @patches.around(torch.autocast, "__enter__")
        def enter(original: Function, region: Any) -> Any:
            # The compiler enters a region by a function of its own, and minds the mode stack.
            if is_dynamo_compiling() or region.device != device_type or _is_compilers(sys._getframe(2)):
                return original(region)
            own = region._enabled, region.fast_dtype
            forbids = not own[0] and not getattr(region, "is_a_flag", False)
            widens = not own[0] and self.is_inside
            vars(region).setdefault(_MODE, []).append((forbids, _Widening().__enter__() if widens else None))
            self.forbidding += forbids
            if overrules and own[0] and own[1].itemsize == 2 and torch.is_grad_enabled():
                region._enabled, region.fast_dtype = dtype is not None, dtype or own[1]
            try:
                return original(region)
            finally:
                region._enabled, region.fast_dtype = own

        @patches.around(torch.autocast, "__exit__")
        def leave(original: Function, region: Any, *args: Any) -> Any:
            if not is_dynamo_compiling() and vars(region).get(_MODE):
                forbids, mode = vars(region)[_MODE].pop()
                self.forbidding -= forbids
                if mode:
                    mode.__exit__(None, None, None)
            return original(region, *args)
