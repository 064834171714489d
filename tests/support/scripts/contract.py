"""A training on which every lever has something to act."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1)
model, data = nn.Sequential(*layers), TensorDataset(torch.rand(40, 2, 4, 4), torch.arange(40))
optimizer, loader = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4), DataLoader(data, 4, shuffle=True)
first = copy.deepcopy((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()))


def restart():
    model.load_state_dict(first[0])
    optimizer.load_state_dict(first[1])
    torch.set_rng_state(first[2])


def steps():
    while True:
        for images, indices in loader:
            optimizer.zero_grad()
            loss = (model(images) - 2).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item(), indices.tolist()
