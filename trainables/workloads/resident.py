"""An image classifier whose whole dataset is one tensor."""

import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from scalesweep.trainables import Workload


def build(samples: int = 50_000, size: int = 96, classes: int = 100) -> Workload:
    # Drawing every pixel would take longer than the trial, and a step's cost does not depend on their variety.
    pictures = torch.rand(min(samples, 256), 3, size, size, dtype=torch.float16)
    images = pictures[torch.arange(samples) % len(pictures)]
    return Workload(
        model=resnet18(num_classes=classes),
        dataset=TensorDataset(images, torch.randint(classes, (samples,))),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0].float()), batch[1]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
    )
