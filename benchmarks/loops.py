"""Hand-written training loops. They share a workload's model and dataset with scalesweep, and nothing else."""

import importlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def plain_loop(workload, params, seconds, batch_per_gpu, precision, data="loader", workers=0, cudnn_benchmark=False):
    """Samples/s over whole epochs, after one epoch of warm-up."""
    multiprocessing.set_start_method("fork", force=True)
    torch.backends.cudnn.benchmark = cudnn_benchmark
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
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

    def epoch():
        for x, y in batches():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    epoch()
    began, epochs = now(), 0
    while time.monotonic() - began < seconds:
        epoch()
        epochs += 1
    return epochs * len(loader) * batch_per_gpu / (now() - began)


def in_fresh_process(function, *args, **kwargs):
    """A bare fork of a process that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torchvision"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args, **kwargs).result()
