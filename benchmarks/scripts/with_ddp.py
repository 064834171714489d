import itertools
import os

import torch
from common import BATCH, CUDA, Model, Stopwatch, dataset

torch.distributed.init_process_group("nccl" if CUDA else "gloo")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if CUDA else "cpu")
model, stopwatch = torch.nn.parallel.DistributedDataParallel(Model().to(device)), Stopwatch()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
sampler = torch.utils.data.DistributedSampler(data := dataset())
loader = torch.utils.data.DataLoader(data, BATCH, sampler=sampler)
for epoch in itertools.count():
    sampler.set_epoch(epoch)
    for x, labels in loader:
        optimizer.zero_grad()
        model(x.to(device), labels.to(device))["loss"].backward()
        optimizer.step()
        stopwatch.step()
