"""What a user hands over to be measured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Workload:
    """A training job, without any code for devices, ranks or precision.

    Attributes:
        model: the network, on the CPU.
        dataset: map-style or iterable.
        loss: takes the wrapped model and a batch that is already on the device; returns a scalar.
        optimizer: takes the trainable parameters. The default is SGD at 1e-3.
        collate: turns a list of samples into a batch. The default also handles None, strings and dataclasses.
        tokens_per_sample: adds `tokens_per_s` to the results.
    """

    model: torch.nn.Module
    dataset: Any
    loss: Callable[[Any, Any], torch.Tensor]
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    tokens_per_sample: int | None = None
