"""Lets gradients lie in DDP's buckets, though a script may keep one that the next backward pass would overwrite.

The script only ever gets aliases of DDP's views, so a bucket's count of users shows whether it has kept any. Each rank
can deal with that alone.
"""

import gc
import weakref
from collections import Counter
from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function
from scalesweep.trainables.training import wrappers
from scalesweep.trainables.training.training import Training

AXIS, OPTION = "bucket_views", "gradient_as_bucket_view"


def _users(storage: Any) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


class Views:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._given: dict[int, tuple[Any, weakref.ref[Any], Any]] = {}  # by weight: it, its alias, and DDP's view
        self._buckets: dict[int, tuple[Any, int]] = {}  # by address: the storage, and its users apart from aliases
        self._copies = False  # the script keeps gradients, and so gets copies, as it would without the lever

    def backward(self, inner: Function, *args: Any, **kwargs: Any) -> None:
        self._spare_kept()
        inner(*args, **kwargs)
        self._hand_out()

    def _attached(self) -> Counter[int]:
        views = (view for weight, alias, view in self._given.values() if alias() is not None and alias() is weight.grad)
        return Counter(view.untyped_storage().data_ptr() for view in views)

    def _hand_out(self) -> None:
        for wrapper in self._training.wrappers.own:
            if wrapper.gradient_as_bucket_view and not self._training.wrappers.own[wrapper].get(OPTION):
                for weight in wrappers.weights(wrapper):
                    if (view := weight.grad) is not None and view._is_view() and not view.requires_grad:
                        weight.grad = view.clone() if self._copies else view.detach()
                        self._given[id(weight)] = weight, weakref.ref(weight.grad), view
        if self._copies:
            self._given.clear()
        elif self._given:
            self._training.tally.acting.add(AXIS)
        storages = {(own := view.untyped_storage()).data_ptr(): own for _, _, view in self._given.values()}
        attached = self._attached()
        self._buckets = {at: (storage, _users(storage) - attached[at]) for at, storage in storages.items()}

    def _spare_kept(self) -> None:
        attached = self._attached()
        if attached.total() == len(self._given):  # they go on accumulating in place, as the script's own would
            return
        kept = {at for at, (storage, others) in self._buckets.items() if _users(storage) > others + attached[at]}
        if not kept:
            return
        ours = {id(each) for weight, _, view in self._given.values() for each in (weight.grad, view, view._base)}
        for each in gc.get_objects():
            is_plain = type(each) is torch.Tensor and each.layout is torch.strided and torch._C._has_storage(each)
            if is_plain and id(each) not in ours and each.untyped_storage().data_ptr() in kept:
                each.data = each.data.clone()
        self._copies = True
        self._training.tally.aside(AXIS, "the script keeps gradients from one step to the next")
