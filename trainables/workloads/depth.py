"""Depth completion: a ResNet-34 encoder-decoder, then propagation by deformable convolutions."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset
from torchvision.models import resnet34
from torchvision.ops import deform_conv2d

from scalesweep.trainables import Workload


class Scenes(Dataset[dict[str, Any]]):
    def __init__(self, samples: int, height: int, width: int) -> None:
        self.samples, self.shape = samples, (height, width)

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> dict[str, Any]:
        depth = 10 * torch.rand(1, *self.shape)
        lidar = depth * (torch.rand(1, *self.shape) < 0.05)
        return {"rgb": torch.rand(3, *self.shape), "lidar": lidar, "depth": depth, "pose": None, "name": f"{index}"}


def block(inputs: int, outputs: int, up: bool = False) -> nn.Module:
    layer = (
        nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1, bias=False)
        if up
        else nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False)
    )
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Completion(nn.Module):
    def __init__(self, propagations: int) -> None:
        super().__init__()
        resnet = resnet34()
        self.rgb, self.lidar = block(3, 48), block(1, 16)
        self.encoder = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4])
        self.decoder = nn.ModuleList([block(512, 256, up=True), block(512, 128, up=True), block(256, 64, up=True)])
        self.depth = nn.Conv2d(128, 1, 3, padding=1)
        self.propagations = propagations
        if propagations:
            self.guide = nn.Conv2d(128, 27, 3, padding=1)  # nine neighbours: an offset in x and y, and a weight

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        features = torch.cat([self.rgb(batch["rgb"]), self.lidar(batch["lidar"])], 1)
        skips = []
        for stage in self.encoder:
            skips.append(features := stage(features))
        for stage, skip in zip(self.decoder, skips[-2::-1], strict=True):
            features = torch.cat([stage(features), skip], 1)
        depth = self.depth(features)
        if self.propagations:
            offsets, weights = self.guide(features).float().split([18, 9], 1)
            offsets, weights, ones = offsets.contiguous(), weights.softmax(1), offsets.new_ones(1, 1, 3, 3)
            for _ in range(self.propagations):
                depth = deform_conv2d(depth.float(), offsets, ones, padding=(1, 1), mask=weights)
        return depth


def build(
    deformable: bool = True, propagations: int = 6, samples: int = 48_000, height: int = 224, width: int = 304
) -> Workload:
    if height % 8 or width % 8:
        raise ValueError("height and width must be multiples of 8.")
    return Workload(
        model=Completion(propagations if deformable else 0),
        dataset=Scenes(samples, height, width),
        loss=lambda model, batch: nn.functional.l1_loss(model(batch).float(), batch["depth"]),
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=1e-4),
    )
