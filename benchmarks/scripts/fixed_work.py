"""A workload whose step takes a fixed processor time. A neighbour slows it, but the host's own drift does not."""

import time

import torch

from scalesweep.trainables import Workload


def build():
    def loss(model, batch):
        end = time.thread_time() + 0.001 * len(batch)
        while time.thread_time() < end:
            pass
        return model(batch).square().mean()

    return Workload(torch.nn.Linear(4, 1), list(torch.ones(50_000, 4)), loss)
