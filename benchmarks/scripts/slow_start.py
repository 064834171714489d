"""Takes ten seconds to start, and then waits for its data: scalesweep tune --budget 2m -- python slow_start.py"""

import time

import torch
from torch import nn


class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.randn(64), index % 10


time.sleep(10)
model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(20):
    for x, y in torch.utils.data.DataLoader(Files(), 32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
