"""Finds the models: the outermost modules that the training calls."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training.model import Layer, Model, Order, is_exporting
from scalesweep.trainables.training.parts import ENTRY, Entry
from scalesweep.trainables.training.steps import Steps
from scalesweep.trainables.training.tally import Tally

_LOOKED_STEPS = 2  # after each new optimizer; while it lasts, every module's call costs a little
_MOST_LOOKS = 16  # a script that keeps making short-lived models would never repay their audits


class Models:
    def __init__(self, device_type: str, steps: Steps, tally: Tally, guarded: bool) -> None:
        self.on_new: list[Callable[[Model], None]] = []  # each is called before the model's first call
        self.is_looking = False
        self._device_type, self._steps, self._tally, self.guarded = device_type, steps, tally, guarded
        self._all: list[Model] = []
        self._met: dict[type, list[weakref.ref[Any]]] = {}  # the weights of each class's latest model
        self._layers: list[Layer] = []
        self.is_inside = False  # a model's call
        self._looks = _MOST_LOOKS

    @property
    def all(self) -> list[Model]:
        self._all = [model for model in self._all if model.module is not None]
        return self._all

    @contextlib.contextmanager
    def layered(self, layer: Layer) -> Iterator[None]:
        """Puts it around the training calls of every model, known or yet to come."""
        try:
            self._arrange([*self._layers, layer])
            yield
        finally:
            self._arrange([each for each in self._layers if each is not layer])

    def begin_anew(self) -> None:
        for model in self.all:
            model.begin_anew(self._layers)

    def needs_auditor(self) -> bool:
        return bool(self._layers) and all(layer.order is not Order.AUDIT for layer in self._layers)

    def _arrange(self, layers: list[Layer]) -> None:
        self._layers = layers
        for model in self.all:
            model.arrange(layers)

    @contextlib.contextmanager
    def within(self) -> Iterator[None]:
        """For running a model's code from outside its own call: none of its parts is taken for another model."""
        before, self.is_inside = self.is_inside, True
        self._look()
        try:
            yield
        finally:
            self.is_inside = before
            self._look()

    def watch(self, patches: Patches) -> None:
        patches.set(nn.Module, ENTRY, None)
        patches.add(torch.jit._recursive.ignored_attributes, ENTRY)  # TorchScript fails on its annotation
        patches.callback(self._leave)
        patches.add(self._steps.on_optimizer, self._look_again)
        self._look_again()

        @patches.around(nn.Module, "compile")
        def compile_in_place(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            earlier: Any = vars(module).get(ENTRY)
            original(module, *args, **kwargs)
            compiled = vars(module)[ENTRY]

            def first_call(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or self.is_inside or not self.is_looking:
                    return compiled(*args, **kwargs)
                return self._meet(module, sys._getframe(2), args, kwargs)

            vars(module)[ENTRY] = entry = earlier if getattr(earlier, "model", None) else Entry(first_call)
            entry.compiled = compiled
            if entry.model and entry.model.inner is module:
                entry.model.compiled = compiled

        @patches.around(nn.Module, "_replicate_for_data_parallel")
        def replicate(original: Function, module: nn.Module) -> Any:
            """A replica starts with a copy of every attribute, and so would call the original's weights."""
            replica: nn.Module = original(module)
            if isinstance(entry := vars(replica).get(ENTRY), Entry):
                del vars(replica)[ENTRY]
                if (model := entry.model) and model.inner is module:
                    weakly = weakref.ref(replica)  # or its weights would stay until the next collection
                    vars(replica)[ENTRY] = lambda *args, **kwargs: model.run(weakly(), args, kwargs)
            return replica

    def _leave(self) -> None:
        self.is_looking = False
        for model in self.all:
            for module in {model.module, model.inner}:
                if compiled := vars(module).pop(ENTRY).compiled:
                    vars(module)[ENTRY] = compiled
            model.arrange([])

    def _look_again(self) -> None:
        self._looks -= not self.is_looking
        if self._looks >= 0:
            self.is_looking = True
            self._steps.after(_LOOKED_STEPS, self._stop_looking)
            self._look()

    def _stop_looking(self) -> None:
        self.is_looking = False
        self._met.clear()
        self._look()

    def _look(self) -> None:
        def meet(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return module._call_impl(*args, **kwargs)
            return self._meet(module, sys._getframe(2), args, kwargs)

        setattr(nn.Module, ENTRY, meet if self.is_looking and not self.is_inside else None)

    def _meet(self, module: nn.Module, caller: Any, args: Any, kwargs: Any) -> Any:
        own = getattr(vars(module).get(ENTRY), "compiled", None)
        weights = (each for each in module.parameters() if each.device.type == self._device_type)
        # The backward pass runs a checkpointed part again, and a tracer's copy of the model is not the model.
        is_passing = get_worker_info() or is_exporting() or self._steps.is_in_backward or hasattr(module, "_is_replica")
        if is_passing or (weight := next(weights, None)) is None or self._is_fleeting(module):
            return (own or module._call_impl)(*args, **kwargs)
        model = Model(module, weight.device, self._tally, self.guarded)
        self._adopt(model)
        with self.within():
            return model.enter(caller, args, kwargs)

    def _is_fleeting(self, module: nn.Module) -> bool:
        """A wrapper that is made anew at each step, as by an ODE's solver. The model lies inside it."""
        weights, earlier = list(module.parameters()), self._met.get(type(module), ())
        self._met[type(module)] = list(map(weakref.ref, weights))
        return [id(each()) for each in earlier] == list(map(id, weights))

    def _adopt(self, model: Model) -> None:
        def outer(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self.is_inside or threading.get_ident() != model.thread:
                return model.plain(model.module, args, kwargs)
            if self.is_looking:
                with self.within():
                    return model.enter(sys._getframe(2), args, kwargs)
            self.is_inside = True
            try:
                return model.enter(sys._getframe(2), args, kwargs)
            finally:
                self.is_inside = False

        def inner(*args: Any, **kwargs: Any) -> Any:
            return model.plain(model.inner, args, kwargs) if is_dynamo_compiling() else model.levered(*args, **kwargs)

        if earlier := getattr(vars(model.inner).get(ENTRY), "model", None):  # it was called bare, before its wrapper
            self._all.remove(earlier)
            earlier.parts.leave()
        model.compiled = getattr(vars(model.inner).get(ENTRY), "compiled", None)
        for module, call in {model.inner: inner, model.module: outer}.items():
            compiled = getattr(vars(module).get(ENTRY), "compiled", None)
            vars(module)[ENTRY] = entry = Entry(call)
            entry.model, entry.compiled = model, compiled
        if model.inner is not model.module and entry.compiled:
            model.call = entry.compiled
        self._all.append(model)
        model.arrange(self._layers)
        for action in self.on_new:
            action(model)
