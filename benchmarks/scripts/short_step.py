"""A 2.5 ms step that is all host time, so that nothing hides what watching adds. See ../overhead.py.

Part of it is a wait by the clock, of as many milliseconds as the benchmark says with each turn.
"""

import sys
import time
from multiprocessing.connection import Client

import torch

STEPS = 64
device = "cuda" if torch.cuda.is_available() else "cpu"
model, batch = torch.nn.PReLU().to(device), torch.ones(STEPS, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
loader = iter(torch.utils.data.DataLoader(range(10**9), 4, collate_fn=len))
benchmark = Client(f"\0{sys.argv[1]}")
while True:
    model.eval()  # so that waiting for a turn counts as a pause
    wait_s = benchmark.recv() / 1000
    model.train()
    for step in range(-4, STEPS):
        if step == 0:
            began = time.perf_counter()
        next(loader)
        optimizer.zero_grad()
        deadline = time.perf_counter() + wait_s
        while time.perf_counter() < deadline:
            pass
        model(batch).sum().backward()
        optimizer.step()
    benchmark.send(1000 * (time.perf_counter() - began) / STEPS)
