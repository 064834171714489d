"""A 2.5 ms step that is all host time, so that nothing hides what watching adds. See ../overhead.py.

It takes turns with the watcher's hooks in place and taken out, in one process, so that the host's drift cancels.
"""

import statistics
import sys
import time

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks as step_hooks

TURNS, STEP_S = int(sys.argv[1]), 0.0025
device = "cuda" if torch.cuda.is_available() else "cpu"
model, batch = torch.nn.PReLU().to(device), torch.ones(64, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
loader = torch.utils.data.DataLoader(range(10**9), 4, collate_fn=len)


def turn(batches, wait_s, steps):
    """Seconds a step. Part of it is a wait by the clock."""
    began = time.perf_counter()
    for _ in range(steps):
        next(batches)
        optimizer.zero_grad()
        deadline = time.perf_counter() + wait_s
        while time.perf_counter() < deadline:
            pass
        model(batch).sum().backward()
        optimizer.step()
    return (time.perf_counter() - began) / steps


def unwatched_turn(batches, wait_s):
    backward, hooks, entry = torch.autograd.backward, dict(step_hooks), vars(model).pop("_compiled_call_impl")
    torch.autograd.backward = getattr(backward, "__wrapped__", backward)
    step_hooks.clear()
    seconds = turn(batches, wait_s, 30)
    torch.autograd.backward, vars(model)["_compiled_call_impl"] = backward, entry
    step_hooks.update(hooks)
    return seconds


watched, plain, wait_s = iter(loader), loader._get_iterator(), 0.002
turn(watched, wait_s, 20)
wait_s += STEP_S - statistics.median(turn(watched, wait_s, 20) for _ in range(15))
for _ in range(TURNS):
    print("pair", unwatched_turn(plain, wait_s), turn(watched, wait_s, 60))
