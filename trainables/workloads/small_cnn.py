"""A two-layer CNN on 940 small images: so little work for a GPU that everything else shows."""

import torch
from torch import nn
from torch.utils.data import Dataset

from scalesweep.trainables import Workload


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, samples: int, size: int) -> None:
        self.samples, self.size = samples, size

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randn(3, self.size, self.size), index % 5


def build(samples: int = 940, size: int = 150) -> Workload:
    side = (((size - 3 - 3) // 2 + 1) - 2 - 3) // 2 + 1
    model = nn.Sequential(
        nn.Conv2d(3, 16, 4),
        nn.ReLU(),
        nn.MaxPool2d(3, 2),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(3, 2),
        nn.Flatten(),
        nn.Linear(32 * side * side, 512),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(512, 5),
    )
    return Workload(
        model=model,
        dataset=Images(samples, size),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
    )
