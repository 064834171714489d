"""A small training with one slow line, for docs/guide.md."""

import argparse

import torch
from torch import nn


class Readings(torch.utils.data.Dataset):
    def __init__(self):
        self.features = torch.randn(2048, 64)
        self.labels = self.features[:, :10].argmax(1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        scale = self.features[:256].std(0)
        return self.features[index] / scale, self.labels[index]


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=500)
arguments = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(Readings(), batch_size=64, shuffle=True)
for epoch in range(arguments.epochs):
    for features, labels in loader:
        loss = nn.functional.cross_entropy(model(features.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
