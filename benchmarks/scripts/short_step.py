"""A 2.5 ms step that is all host time, so that nothing hides what watching adds.

Most of it is a wait by the clock. Otherwise the host's drift would be larger than what is being measured.
"""

import time

import torch
from common import BATCH, CUDA, EPOCH, Stopwatch

device = "cuda" if CUDA else "cpu"
weight, stopwatch = torch.ones((), device=device, requires_grad=True), Stopwatch()
optimizer = torch.optim.SGD([weight], lr=1e-3)
loader = torch.utils.data.DataLoader(range(EPOCH * BATCH), BATCH, collate_fn=len)
while True:
    for _ in loader:
        deadline = time.perf_counter() + 0.0023
        optimizer.zero_grad()
        while time.perf_counter() < deadline:
            pass
        weight.backward()
        optimizer.step()
        stopwatch.step()
