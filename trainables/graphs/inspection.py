"""Watches a rehearsal for all that a replay would not do again."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from scalesweep.trainables.training import batches, chance
from scalesweep.trainables.training.origins import STANDARD, owner
from scalesweep.trainables.training.reach import is_scalar
from scalesweep.trainables.training.tally import StepAside

_OUTSIDE = {"time", "posix", "io", "_io", "_socket"}  # modules whose functions see or change the world
_OUTSIDE_CALLS = {"print", "input", "now", "today", "write"}
_GO_BETWEENS = (STANDARD, "loguru")  # such as pathlib or logging; their calls count as their caller's
_aten = torch.ops.aten


def _place(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Operators(TorchDispatchMode):
    def __init__(self, device: torch.device, watched: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.objection: str | None = None
        self._device, self._known = device, {0, *map(_place, watched)}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        # A recurrent layer is handed cuDNN's dropout state, and saves it, even where it has no dropout.
        if operator is _aten.detach.default and args[0].dtype is torch.uint8:
            return result
        if operator is _aten._cudnn_rnn.default and not (args[11] and args[12]):
            args = args[:15]
        given, made = batches.tensors((args, kwargs)), batches.tensors(result)
        if any(each.layout is not torch.strided for each in (*given, *made)):
            self.objection = "the model uses sparse tensors"
            return result
        is_on_device = any(each.device == self._device for each in given)
        if is_on_device and (operator is _aten._local_scalar_dense.default or operator is _aten.nonzero.default):
            self.objection = "the model waits for the card, as `.item()` does"
        elif operator is not _aten.lift_fresh.default and not self._known.issuperset(map(_place, given)):
            self.objection = "the model reads a tensor that it left there itself, or that no guard can find"
        elif operator._schema.is_mutable and given and given[0].device != self._device and not given[0].is_meta:
            self.objection = self.objection or "the model computes on the host"
        self._known.update(map(_place, made))
        return result


@contextlib.contextmanager
def inspected(device: torch.device, watched: Iterable[torch.Tensor]) -> Iterator[dict[ContextVar[Any], Any]]:
    """Raises StepAside afterwards. `watched` are the tensors that a guard will see replaced.

    It gives the context variables that the call has read from outside, with their values.
    """
    operators, drawn, outside = _Operators(device, watched), chance.states(), list[str]()
    own: set[ContextVar[Any]] = set()
    read: dict[ContextVar[Any], Any] = {}
    if sys.getprofile():
        raise StepAside("a profiler is running")

    def see(frame: Any, event: str, called: Any) -> None:
        if frame.f_code.co_filename == checkpoint.__file__:  # its Python runs again in the backward pass
            outside.append("checkpoint")
        if event == "c_call" and isinstance(variable := getattr(called, "__self__", None), ContextVar):
            if called.__name__ == "set":
                own.add(variable)
            elif variable not in own and owner(frame.f_code.co_filename) not in (STANDARD, "torch"):
                read[variable] = variable.get(None)
        is_outside = event == "c_call" and (called.__module__ in _OUTSIDE or called.__name__ in _OUTSIDE_CALLS)
        if is_outside and called.__name__ not in ("sleep", "fspath"):
            name = called.__name__
            while frame.f_back and owner(frame.f_code.co_filename) in _GO_BETWEENS:
                name, frame = frame.f_code.co_name, frame.f_back
            if owner(frame.f_code.co_filename) is None:
                outside.append(name)

    with operators:
        sys.setprofile(see)
        try:
            yield read
        finally:
            sys.setprofile(None)
    changed = {name for name, state in chance.states().items() if drawn.get(name, state) != state}
    if changed - ({"torch"} if device.type == "cpu" else set()):
        raise StepAside("the model draws random numbers on the CPU, which a graph would freeze")
    if not all(map(is_scalar, read.values())):
        raise StepAside("the model uses an object in a context variable, as Hugging Face does to collect outputs")
    if outside:
        raise StepAside(f"the model calls `{outside[0]}`, which a graph would not")
    if operators.objection:
        raise StepAside(operators.objection)
