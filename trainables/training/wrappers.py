"""The script's DistributedDataParallel wrappers, which levers may have built with other options."""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from scalesweep.trainables.hooks.patcher import Function, Patches

Change = Callable[[nn.Module, dict[str, Any]], dict[str, Any]]  # from a module and the script's options, to others

_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
_NOT_OPTIONS = {*vars(nn.Module()), "require_backward_grad_sync", "require_forward_param_sync", "_join_config"}


def weights(wrapper: Any) -> list[torch.Tensor]:
    """Those whose gradients it exchanges."""
    return [each for each in wrapper._module_parameters if each.requires_grad]


def has_sparse_gradients(module: nn.Module) -> bool:
    return any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in module.modules())


class Wrappers:
    def __init__(self) -> None:
        self.own: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()  # the script's options
        self.calls: Counter[bool] = Counter()  # with gradients, by whether their backward pass was to exchange
        self.on_call: list[Callable[[Any], None]] = []  # each is given the wrapper, when its model has returned
        self._changes: list[Change] = []

    def watch(self, patches: Patches) -> None:
        @patches.around(DistributedDataParallel, "__init__")
        def construct(original: Function, *args: Any, **kwargs: Any) -> None:
            own = dict(_SIGNATURE.bind(*args, **kwargs).arguments)
            wrapper, module = own.pop("self"), own.pop("module")
            changes = {name: value for change in self._changes for name, value in change(module, own).items()}
            original(wrapper, module, **own | changes)
            self.own[wrapper] = own

        @patches.around(DistributedDataParallel, "_post_forward")
        def returned(original: Function, wrapper: Any, output: Any) -> Any:
            if not is_dynamo_compiling() and torch.is_grad_enabled():
                self.calls[wrapper.require_backward_grad_sync] += 1
                for action in self.on_call:
                    action(wrapper)
            return original(wrapper, output)

    def change(self, patches: Patches, change: Change) -> None:
        """For wrappers that exist and those to come. All ranks must begin and end it at the same step."""
        patches.callback(self._rebuild)
        patches.add(self._changes, change)
        self._rebuild()

    def _rebuild(self) -> None:
        """Each takes over the insides of a new twin, so that the script's references stay true."""
        for wrapper, own in list(self.own.items()):
            if dist.is_initialized() and not wrapper._comm_hooks:  # the script's hook would be lost
                unsynced: dict[str, Any] = {"init_sync": False} if "init_sync" in _SIGNATURE.parameters else {}
                twin = DistributedDataParallel(wrapper.module, **own | unsynced)
                del self.own[twin]
                wrapper._remove_autograd_hooks()
                vars(wrapper).update({name: value for name, value in vars(twin).items() if name not in _NOT_OPTIONS})
