"""Video classification with r3d_18 on generated uint8 clips."""

import torch
from torch import nn
from torch.utils.data import Dataset
from torchvision.models.video import r3d_18

from scalesweep.trainables import Workload


class Clips(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, clips: int, frames: int, size: int, classes: int) -> None:
        self.clips, self.shape, self.classes = clips, (3, frames, size, size), classes

    def __len__(self) -> int:
        return self.clips

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randint(256, self.shape, dtype=torch.uint8), index % self.classes


def build(clips: int = 1760, frames: int = 64, size: int = 224, classes: int = 400) -> Workload:
    return Workload(
        model=r3d_18(num_classes=classes),
        dataset=Clips(clips, frames, size, classes),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0] / 255), batch[1]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-4),
    )
