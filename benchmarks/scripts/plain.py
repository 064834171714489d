import torch
from common import BATCH, CUDA, Model, Stopwatch, dataset

device = "cuda" if CUDA else "cpu"
model, stopwatch = Model().to(device), Stopwatch()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
loader = torch.utils.data.DataLoader(dataset(), BATCH, shuffle=True)
while True:
    for x, labels in loader:
        optimizer.zero_grad()
        model(x.to(device), labels.to(device))["loss"].backward()
        optimizer.step()
        stopwatch.step()
