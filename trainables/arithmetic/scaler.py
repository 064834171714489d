"""Scales the loss under fp16, within the backward pass alone. The script only ever sees true gradients."""

from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import batches, graph

_FIRST, _MOST, _PATIENCE = 2.0**12, 2.0**24, 200  # the last: sound passes after which the scale doubles


class Scaler:
    def __init__(self, patches: Patches) -> None:
        self.is_needed = True  # or the script has a scaler of its own
        self._scale, self._sound = _FIRST, 0

        @patches.around(torch.amp.GradScaler, "scale")
        def scale(original: Function, scaler: Any, outputs: Any) -> Any:
            self.is_needed &= not scaler._enabled
            return original(scaler, outputs)

    def scale(self, overflowed: bool = False) -> float:
        self._scale /= 4 if overflowed else 1
        return self._scale if self.is_needed else 1.0

    def backward(self, inner: Function, tensors: Any, *args: Any, **kwargs: Any) -> bool:
        """Returns whether it overflowed. The step then has zeros for gradients, much as GradScaler skips it."""
        leaves, scale = graph.leaves(batches.tensors(tensors)), self._scale
        for leaf in leaves:
            if leaf.grad is not None:  # it goes on accumulating, and DDP exchanges the sum
                leaf.grad.mul_(scale)
        inner(batches.map_leaves(lambda loss: loss * scale, tensors), *args, **kwargs)
        gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
        if not gradients:
            return False
        with torch.no_grad():
            torch._foreach_mul_(gradients, 1 / scale)
            norms = torch._foreach_norm([each._values() if each.is_sparse else each for each in gradients])
            overflowed = not torch.stack([each.to(norms[0].device) for each in norms]).isfinite().all()
            if overflowed:
                torch._foreach_zero_(gradients)
        self._sound = 0 if overflowed else self._sound + 1
        if not overflowed and self._sound % _PATIENCE == 0:
            self._scale = min(_MOST, 2 * scale)
        self.scale(overflowed)
        return overflowed
