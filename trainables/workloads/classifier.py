"""Any torchvision classifier, on JPEG files."""

from typing import Any

import torch
import torchvision
from torch import nn

from scalesweep.trainables import Workload
from scalesweep.trainables.workloads.jpegs import image_folder


def loss(model: nn.Module, batch: Any) -> torch.Tensor:
    images, labels = batch
    outputs = model(images)
    main, *auxiliary = outputs if isinstance(outputs, tuple) else [outputs]
    total = nn.functional.cross_entropy(main, labels)
    for each in auxiliary:  # Inception and GoogLeNet have these
        total = total + 0.4 * nn.functional.cross_entropy(each, labels)
    return total


def build(
    model: str = "resnet50", folder: str | None = None, images: int = 100_000, size: int | None = None
) -> Workload:
    dataset = image_folder(folder, images, size or (299 if model == "inception_v3" else 224))
    options = {"init_weights": False} if model in ("inception_v3", "googlenet") else {}
    return Workload(
        model=torchvision.models.get_model(model, num_classes=max(1000, len(dataset.classes)), **options),
        dataset=dataset,
        loss=loss,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
    )
