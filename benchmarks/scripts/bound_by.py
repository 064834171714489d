"""A small training that is bound by one thing: python bound_by.py communication|compute|loader"""

import sys

import torch
from torch import nn

WIDTH, DEPTH, BATCH, WORKERS = {
    "communication": (2048, 4, 1, 0),
    "compute": (256, 6, 1024, 0),
    "loader": (64, 2, 32, 2),
}[sys.argv[1]]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        sum(range(100_000))
        return torch.ones(WIDTH)


model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(DEPTH)))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
if WORKERS:
    loader = torch.utils.data.DataLoader(Samples(), BATCH, num_workers=WORKERS)
else:
    loader = torch.utils.data.DataLoader([torch.rand(BATCH, WIDTH)] * 10**5, None)
for batch in loader:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
