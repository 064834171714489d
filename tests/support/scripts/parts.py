"""What the tests' short scripts are made of. Each forward pass of a Net takes 20 ms on the played clock."""

# ruff: noqa: E402, F401
import contextlib
import gc
import itertools
import json
import os
import sys
import time
from pathlib import Path

gc.disable()  # torch loads a fifth sooner, and no collection adds to a step's known cost

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

with contextlib.suppress(ImportError):
    import played

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Net(nn.Linear):
    def __init__(self, inputs=4, outputs=1):
        super().__init__(inputs, outputs, device=device)

    def forward(self, x):
        time.sleep(0.02)
        return super().forward(x.to(device))


def loader(batch=4, samples=4000):
    return DataLoader(torch.rand(samples, 4), batch)


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=1e-3, **options)


def train(model=None, batches=None):
    optimizer = sgd(model := model or Net())
    for batch in batches or loader():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def say(**seen):
    print("\nsaid", json.dumps(seen, default=str))
