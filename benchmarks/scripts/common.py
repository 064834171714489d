"""The job that the scripts share, and their own stopwatch. None of them knows of scalesweep.

A script prints its rate after each epoch. With LONG_RUN=SECONDS in its environment, it exits after that long.
"""

import os
import time

import torch
from torch import nn

CUDA = torch.cuda.is_available()
BATCH, EPOCH = 64, 64
WIDTH = 4096 if CUDA else 256


def dataset():
    return torch.utils.data.TensorDataset(torch.randn(EPOCH * BATCH, 16), torch.randint(10, (EPOCH * BATCH,)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [layer for _ in range(WIDTH.bit_length() // 2) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
        self.layers = nn.Sequential(nn.Linear(16, WIDTH), *hidden, nn.Linear(WIDTH, 10))

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


class Stopwatch:
    steps = 0

    def step(self):
        self.steps += 1
        if self.steps % EPOCH:
            return
        if CUDA:
            torch.cuda.synchronize()
        if self.steps == EPOCH:
            self.began = time.monotonic()
            return
        seconds = time.monotonic() - self.began
        print(f"\nrate {(self.steps - EPOCH) * BATCH * int(os.environ.get('WORLD_SIZE', 1)) / seconds}", flush=True)
        if seconds > float(os.environ.get("LONG_RUN", "inf")):
            raise SystemExit
