"""Hand-written training loops. They share a workload's model and dataset with scalesweep, and nothing else."""

import contextlib
import importlib
import multiprocessing
import sys
import time
import types
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def steps(workload, params, batch_per_gpu, precision, data="loader", workers=0, cudnn_benchmark=False):
    """Trains for ever. After each step, yields whether it ended an epoch."""
    multiprocessing.set_start_method("fork", force=True)
    torch.backends.cudnn.benchmark = cudnn_benchmark
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    autocast = torch.autocast(DEVICE, torch.bfloat16) if precision == "bf16" else contextlib.nullcontext()
    job = importlib.import_module(f"scalesweep.trainables.workloads.{workload.replace('-', '_')}").build(**params)
    model = job.model.to(DEVICE)
    optimizer = job.optimizer(model.parameters()) if job.optimizer else torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = torch.utils.data.DataLoader(job.dataset, batch_per_gpu, shuffle=True, num_workers=workers, drop_last=True)
    if data == "device":
        images, labels = (torch.cat(column).to(DEVICE) for column in zip(*loader, strict=True))

    def batches():
        if data == "loader":
            return ((x.to(DEVICE), y.to(DEVICE)) for x, y in loader)
        return (
            (images[rows], labels[rows]) for rows in torch.randperm(len(images), device=DEVICE).split(batch_per_gpu)
        )

    length = len(loader)
    while True:
        for number, (x, y) in enumerate(batches(), 1):
            optimizer.zero_grad()
            with autocast:
                loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            yield number == length


def plain_loop(seconds, batch_per_gpu, whole_epochs=True, **job):
    """Samples/s over whole epochs after one of warm-up, or else over steps after three."""
    training = enumerate(steps(batch_per_gpu=batch_per_gpu, **job), 1)
    stops = (count for count, ended_epoch in training if (ended_epoch if whole_epochs else count >= 3))
    first, began = next(stops), now()
    last = next(count for count in stops if time.monotonic() - began >= seconds)
    return (last - first) * batch_per_gpu / (now() - began)


def in_fresh_process(function, *args, **kwargs):
    """A bare fork of a process that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torchvision"])
    no_main = mock.patch.dict(sys.modules, __main__=types.ModuleType("__main__"))  # or each fork would import it
    with no_main, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args, **kwargs).result()
