"""The tensors that a captured call saves for its backward passes, which may be captured too, or run as they are."""

from contextlib import AbstractContextManager
from typing import Any

import torch


class Saved:
    """Attention keeps its dropout's seed on the host, except in a capture, and its backward pass assumes the same."""

    def __init__(self) -> None:
        self._on_host: list[bool] = []  # of each single number that the latest run saved

    def hooks(self) -> AbstractContextManager[Any]:
        """Without any, autograd would also refuse its saved tensors once the optimizer has written to them."""
        rehearsed, self._on_host = iter(self._on_host), (on_host := [])

        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
            if tensor.dim() or tensor.is_floating_point():
                return tensor.detach(), False
            on_host.append(tensor.is_cpu)
            return tensor.detach(), next(rehearsed, False) and not tensor.is_cpu

        def unpack(packed: tuple[torch.Tensor, bool]) -> torch.Tensor:
            tensor, has_moved = packed
            return tensor.cpu() if has_moved and not torch.cuda.is_current_stream_capturing() else tensor

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
