"""Finds the models: the outermost modules that the training calls. Levers wrap their calls, never the modules."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import _get_sequence_nr as _nodes_made
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import get_worker_info

from scalesweep.trainables import batches
from scalesweep.trainables.attach.ledger import Ledger
from scalesweep.trainables.attach.patching import Function, around

# Module.__call__ goes through this attribute if it is set. Unlike `forward` or a hook, it is neither saved nor copied.
_ENTRY = "_compiled_call_impl"


class _Entry(staticmethod):
    def __reduce__(self) -> Any:
        return type(None), ()  # for the modules that copy all their attributes, as RNNs do


def _own_call(module: nn.Module) -> Function:
    return vars(module).get(_ENTRY) or module._call_impl


class Model:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device = module, device
        self.call = _own_call(module)  # levers replace it with a function that calls it
        self.inner = module.module if isinstance(module, nn.DataParallel | DistributedDataParallel) else module
        self.trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.watched = self.call  # and the ledger's function calls that
        self.time_major: tuple[int, ...] | None = None  # the (length, batch) that a recurrent or attention layer saw
        self.batch_dim = 0
        self.autocast: torch.dtype | None = None  # what was on around its first training call
        self.was_compiled = False  # by the lever
        self.is_opaque = False  # its operators do not show in the autograd graph

    def is_compiled(self) -> bool:
        return self.was_compiled or hasattr(self.inner, "_orig_mod") or hasattr(self.inner, "_is_compiled_in_place")

    def inner_name(self, name: str) -> str:
        return name if self.inner is self.module else f"{name}.module"

    def wrap_inner(self, wrap: Callable[[Function], Function]) -> None:
        """For what must happen inside DDP."""
        if self.inner is self.module:
            self.call = wrap(self.call)
        else:
            vars(self.inner)[_ENTRY] = _Entry(wrap(_own_call(self.inner)))


class Models:
    def __init__(self, device_type: str, ledger: Ledger) -> None:
        self.all: list[Model] = []
        self.on_new: list[Callable[[Model], None]] = []  # each is called before the model's first call
        self.on_last: list[Callable[[Model], None]] = []  # the same, after those
        self._device_type, self._ledger = device_type, ledger
        self._looking = self._inside = False
        self._outputs: weakref.WeakSet[Any] = weakref.WeakSet()  # storages

    def trained(self) -> list[Model]:
        return [model for model in self.all if model in self._ledger.called]

    def watch(self) -> None:
        self._looking = True
        self._look()

        @around(nn.Module, "compile")
        def compile_in_place(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            compiled, vars(module)["_is_compiled_in_place"] = _own_call(module), True

            def first_call(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return compiled(*args, **kwargs)
                vars(module)[_ENTRY] = compiled
                return compiled(*args, **kwargs) if self._inside else self._meet(module, *args, **kwargs)

            vars(module)[_ENTRY] = _Entry(first_call)

    def take_out(self) -> None:
        """Leaves only the levers' part of each call."""
        for model in self.all:
            vars(model.module)[_ENTRY] = None if model.call == model.module._call_impl else _Entry(model.call)

    def put_back(self) -> None:
        for model in self.all:
            vars(model.module)[_ENTRY] = model.watched

    def stop_looking(self) -> None:
        """From here on only the models' own calls cost anything."""
        self._looking = False
        self._look()

    def _look(self) -> None:
        def meet(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return module._call_impl(*args, **kwargs)
            return self._meet(module, *args, **kwargs)

        setattr(nn.Module, _ENTRY, meet if self._looking and not self._inside else None)

    def _meet(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if get_worker_info():
            self.stop_looking()
        weights = (each for each in module.parameters() if each.device.type == self._device_type)
        if self._looking and (weight := next(weights, None)) is not None:
            self._adopt(Model(module, weight.device))
        return _own_call(module)(*args, **kwargs)

    def _adopt(self, model: Model) -> None:
        plain, ledger = model.call, self._ledger
        self.all.append(model)
        for action in (*self.on_new, *self.on_last):
            action(model)

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._inside:
                return plain(*args, **kwargs)
            self._inside, before = True, _nodes_made()
            try:
                output = self._study(model, args, kwargs) if self._looking else model.call(*args, **kwargs)
            except Exception:
                ledger.mishap = True
                raise
            finally:
                self._inside = False
                if self._looking:
                    self._look()
            if (after := _nodes_made()) > before and torch.is_grad_enabled():  # autocast makes nodes even without
                given = args[0] if args and type(args[0]) is torch.Tensor and args[0].ndim else _input(args, kwargs)
                derived = ledger.by_inputs and len(self.all) > 1 and self._is_derived(given, output)
                ledger.forward(model, given, derived, before, after)
            return output

        model.watched = vars(model.module)[_ENTRY] = _Entry(call)

    def _study(self, model: Model, args: Any, kwargs: Any) -> Any:
        """One of the first calls, in which there is time to see how the model reads its input."""
        self._look()
        if not torch.is_grad_enabled():
            return model.call(*args, **kwargs)
        if torch.is_autocast_enabled(self._device_type):
            model.autocast = torch.get_autocast_dtype(self._device_type)
        given = _input(args, kwargs)
        layers = [each for each in model.module.modules() if getattr(each, "batch_first", True) is False]
        if not layers or given is None or given.ndim < 2 or model.time_major or self._ledger.has_loader():
            return model.call(*args, **kwargs)

        def see(_: nn.Module, inputs: Any) -> None:
            if inputs and isinstance(inputs[0], torch.Tensor):
                model.time_major = model.time_major or tuple(inputs[0].shape[:2])

        hooks = [layer.register_forward_pre_hook(see) for layer in layers]
        try:
            return model.call(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()
            model.batch_dim = int(model.time_major == tuple(given.shape[:2]))

    def _is_derived(self, given: torch.Tensor | None, output: Any) -> bool:
        """Whether the input is another model's output, as a GAN's fakes are, and so no sample."""
        derived = given is not None and (given.requires_grad or _storage(given) in self._outputs)
        self._outputs.update(filter(None, map(_storage, batches.tensors(output))))
        return derived


def _storage(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if type(tensor) is torch.Tensor and tensor.layout is torch.strided else None


def _input(args: Any, kwargs: Any) -> torch.Tensor | None:
    """The tensor that holds the batch."""
    if isinstance(ids := kwargs.get("input_ids"), torch.Tensor):
        return ids
    return next((tensor for tensor in batches.tensors((args, kwargs)) if tensor.ndim and not tensor.is_nested), None)
