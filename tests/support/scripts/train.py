"""A training script of known cost, with a switch for each habit that real ones have."""

# ruff: noqa: E402
import argparse
import gc
import itertools
import os
import time
from pathlib import Path

gc.disable()  # torch loads a fifth sooner, and no collection adds to a step's known cost

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import played  # noqa: F401  # isort: skip

parser = argparse.ArgumentParser()
for name, default in {"batch": 4, "samples": 100_000, "accumulate": 1, "steps": 10**9, "spawn": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name, default in {"step": 0.03, "sample": 0.0, "first": 0.0}.items():
    parser.add_argument(f"--{name}", type=float, default=default)
parser.add_argument("--habit", default="")
parser.add_argument("--say", default="")
args = parser.parse_args()


class Slow(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        time.sleep(args.sample)
        return torch.ones(4)


class Sleeper(nn.Linear):
    def forward(self, x):
        time.sleep(args.step)
        return super().forward(x)


def batches(loader):
    if args.habit == "no_loader":
        return itertools.repeat(torch.ones(args.batch, 4))
    return itertools.cycle(loader) if args.habit == "cycle" else loader


def main(rank=None):
    print(f"said: {args.say}")
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, critic = Sleeper(4, 1).to(device), nn.Linear(4, 1).to(device)
    if rank is not None:
        dist.init_process_group("gloo", f"file://{Path.cwd()}/group-{os.getppid()}", rank=rank, world_size=args.spawn)
    elif args.habit in ("ddp", "metrics_only", "by_hand"):
        dist.init_process_group("gloo")
    if args.habit == "ddp" or rank is not None:
        model = nn.parallel.DistributedDataParallel(model)
    if args.habit == "dp":
        model = nn.DataParallel(model, [0, 0] if device == "cuda" else None)
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in (model, critic)]
    scaler = torch.amp.GradScaler(device, enabled=args.habit == "scaler")
    loader, passes = DataLoader(Slow(args.samples), args.batch), itertools.count(1)
    while True:
        model.train()
        for batch in batches(loader):
            if (count := next(passes)) > args.steps:
                return
            if args.habit == "crash" and count == 3:
                raise ValueError("planted crash")
            time.sleep(args.first * (count == 1))
            loss = model(batch.to(device)).square().mean()
            scaler.scale(loss).backward()
            if args.habit == "scaler" and count % 2:
                model.weight.grad.fill_(float("inf"))
            if args.habit == "metrics_only":
                dist.all_reduce(loss.detach().cpu())
            if args.habit == "by_hand":
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad)
            if count % args.accumulate == 0 and args.habit != "never_steps":
                scaler.step(optimizers[0])
                scaler.update(1.0 if args.habit == "scaler" else None)
                model.zero_grad()
            if args.habit == "two_optimizers":
                critic(batch.to(device)).mean().backward()
                optimizers[1].step()
        if args.habit == "validates":
            model.eval()
            with torch.no_grad():
                for batch in DataLoader(Slow(24), args.batch):
                    model(batch.to(device))
            torch.save(SlowToSave(), "checkpoint.pt")


class SlowToSave:
    def __getstate__(self):
        time.sleep(0.1)


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=args.spawn) if args.spawn else main()
