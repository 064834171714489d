"""Workloads whose cost or behaviour is known."""

import contextlib
import ctypes
import dataclasses
import itertools
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from scalesweep.trainables import Workload

with contextlib.suppress(ImportError):
    import played


def rank():
    return int(os.environ["RANK"])


def note(log, **facts):
    with Path(log, f"{rank()}.jsonl").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Slow(Dataset):
    def __init__(self, samples, sample_s=0.0, start_s=0.0, decode_s=0.0):
        self.samples, self.sample_s, self.start_s, self.decode_s = samples, sample_s, start_s, decode_s

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        if get_worker_info() and self.start_s:  # once in each worker's life
            time.sleep(self.start_s)
            self.start_s = 0
        if self.sample_s:
            time.sleep(self.sample_s)
        if self.decode_s:
            spin(self.decode_s)
        return torch.full((4,), index / self.samples), index


def sleepy(
    step_s=0.01,
    sample_s=0.0,
    decode_s=0.0,
    start_s=0.0,
    first_s=0.0,
    slow_steps=1,
    tenth_s=0.0,
    drift_s=0.0,
    exchange_s=0.0,
    straggle_s=0.0,
    leak_mib=0,
    samples=100_000,
    tag=None,
    real=False,
):
    if real:
        played.stop()
    calls, kept = itertools.count(), []

    def slow_exchange(state, bucket):
        time.sleep(exchange_s)
        return allreduce_hook(state, bucket)

    def loss(model, batch):
        call = next(calls)
        if exchange_s and not call:
            model.register_comm_hook(None, slow_exchange)
        kept.append(torch.ones(leak_mib << 18)) if leak_mib else None
        more = first_s * (call < slow_steps) + tenth_s * (call % 10 == 9) + drift_s * call
        time.sleep(step_s + more + straggle_s * rank())
        return model(batch[0]).square().mean()

    return Workload(nn.Linear(4, 1), Slow(samples, sample_s, start_s, decode_s), loss)


def faulty(fault="none", log=None, on_rank=0, from_batch=0):
    """`sleepy`, except for one fault at its third step."""
    workload, calls = sleepy(), itertools.count()
    if log:
        note(log, pid=os.getpid(), daemon=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)

    def loss(model, batch):
        if log and not (call := next(calls)):
            import psutil

            note(log, workers=[child.pid for child in psutil.Process().children()])
        elif not log:
            call = next(calls)
        if call >= 2 and rank() == on_rank and len(batch[0]) >= from_batch:
            if fault == "raise":
                raise ValueError("planted <b>fault</b> \x1b[2J at postgresql://me:hunter2@db/x")
            if fault == "oom":
                torch.empty(1 << 50, device=batch[0].device)
            if fault == "segfault":
                ctypes.string_at(0)
            if fault == "exit":
                os._exit(3)
            if fault == "hang":
                signal.pause()
            if fault == "missing":
                Path("/no/such/data").read_bytes()
            if fault == "probe" and not optimizers[0].param_groups[0]["lr"]:
                raise ValueError("planted fault in a probe")
        return workload.loss(model, batch) * (float("nan") if fault == "nan" else 1)

    optimizers = []

    def optimizer(parameters):
        optimizers.append(torch.optim.SGD(parameters, lr=0.01))
        return optimizers[0]

    return dataclasses.replace(workload, loss=loss, optimizer=optimizer)


class Pictures(Dataset):
    def __init__(self, samples, dims, log):
        self.samples, self.shape, self.log = samples, (2,) + (4,) * dims, log

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        with Path(self.log, f"reads-{rank()}").open("a") as file:
            file.write(f"{index}\n")
        worker = get_worker_info()
        image = torch.randn(self.shape, generator=torch.Generator().manual_seed(index))
        return {"image": image, "index": index, "pid": os.getpid(), "workers": worker.num_workers if worker else 0}


class Net(nn.Module):
    def __init__(self, dims, norm):
        super().__init__()
        conv, batch_norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
        block = nn.Sequential(conv(2, 4, 3), batch_norm(4) if norm else nn.Identity(), nn.Tanh())
        self.body, self.head = nn.Sequential(block, nn.Flatten()), nn.Linear(4 * 2**dims, 2)

    def forward(self, images):
        if not torch.compiler.is_compiling():
            self.tf32 = [torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32]
        features = self.body[0](images)
        self.layout, self.dtype = features.stride(1) == 1, features.dtype
        return self.head(self.body[1](features)) + (1000 if torch.compiler.is_compiling() else 0)


def observed(log, samples=64, dims=2, norm=False, step_s=0.02, awaits=0):
    """Writes down, at each forward pass, all that can be seen of the settings from inside.

    It first waits until so many samples have been read, which takes a worker longer on a busy host.
    """
    net, counts = Net(dims, norm), {"items": 0, "exchanges": 0, "updates": 0}
    item, pinned = torch.Tensor.item, set()

    def counting_item(tensor):
        counts["items"] += tensor.is_floating_point()
        return item(tensor)

    def noting_to(tensor, *args, to=torch.Tensor.to, **kwargs):
        if tensor.dim() == dims + 2 and not isinstance(tensor, nn.Parameter) and not torch.compiler.is_compiling():
            pinned.add("card" if tensor.is_cuda else "pinned" if tensor.is_pinned() else "pageable")
        return to(tensor, *args, **kwargs)

    def counting_exchange(state, bucket):
        counts["exchanges"] += 1
        return allreduce_hook(state, bucket)

    def optimizer(parameters):
        sgd = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
        sgd.register_step_post_hook(lambda *_: counts.update(updates=counts["updates"] + 1))
        return sgd

    def reads():
        return len(Path(log, f"reads-{rank()}").read_text().split())

    def loss(model, batch):
        if isinstance(model, nn.parallel.DistributedDataParallel) and not model._comm_hooks:
            model.register_comm_hook(None, counting_exchange)
        deadline = time.monotonic() + 10
        while awaits and reads() < awaits and time.monotonic() < deadline:
            time.sleep(0.02)
        weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in net.parameters()]
        output, image = model(batch["image"]), batch["image"]
        time.sleep(step_s)
        note(
            log,
            **counts,
            indices=batch["index"].tolist(),
            loader_pid=batch["pid"].tolist()[0],
            workers=batch["workers"].tolist()[0],
            reads=reads(),
            weights=torch.cat([weight.detach().flatten() for weight in weights]).tolist(),
            wrapper=type(model).__name__,
            norm=type(net.body[0][1]).__name__,
            device=image.device.type,
            source=sorted(pinned),
            dtype=str(getattr(net, "dtype", None)),  # DataParallel's replicas keep theirs
            compiled=bool(output.mean() > 500),
            channels_last=[getattr(net, "layout", None), not weights[0].is_contiguous()],
            benchmark=torch.backends.cudnn.benchmark,
            tf32=getattr(net, "tf32", None),
            threads=torch.get_num_threads(),
            pid=os.getpid(),
        )
        pinned.clear()
        return (output.float() - (1001 if output.mean() > 500 else 1)).square().mean() / 100

    torch.Tensor.item, torch.Tensor.to = counting_item, noting_to
    return Workload(net, Pictures(samples, dims, log), loss, optimizer)


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str
    mask: torch.Tensor | None = None


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.ones(4) for _ in range(40 + 8 * rank()))


class Heads(nn.Module):
    def __init__(self, unused):
        super().__init__()
        self.frozen, self.a, self.b = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1), nn.Linear(4, 1)
        self.spare = nn.Linear(4, 1) if unused else None

    def forward(self, x):
        return {"a": self.a(self.frozen(x)), "b": self.b(x)}


def awkward(kind, unused=False):
    """Real jobs' batches and models."""

    def checked(batch):
        assert len(batch.name) == len(batch.x) and batch.mask is None
        assert [float(name) for name in batch.name] == batch.x[:, 0].tolist()
        return batch.x

    rows = [(torch.full((4,), float(i)), str(i)) for i in range(64)]
    dataset, take, collate = {
        "dataclass": ([Sample(*row) for row in rows], checked, None),
        "tuple": ([(*row, None) for row in rows], lambda batch: checked(Sample(*batch)), None),
        "dict": ([{"in": vars(Sample(*row))} for row in rows], lambda batch: checked(Sample(**batch["in"])), None),
        "iterable": (Stream(), lambda batch: batch, None),
        "varying": (
            [torch.ones(1 + i, 4) for i in range(64)],
            lambda batch: batch,
            lambda samples: nn.utils.rnn.pad_sequence(samples, batch_first=True),
        ),
        "huge": (Huge(), lambda batch: batch, None),
    }[kind]

    def loss(model, batch):
        time.sleep(0.02)
        return sum(output.tanh().mean() for output in model(take(batch)).values())

    return Workload(Heads(unused), dataset, loss, collate=collate)


class Huge(Dataset):
    def __len__(self):
        return 10**8

    def __getitem__(self, index):
        return torch.zeros(2**16, 4)


def on_card(passes=24, batch_mib=0, host_s=0.0):
    """A fixed amount of kernel time, with a planted copy or a planted pause on the host."""
    row = torch.zeros(max(1, batch_mib << 18))
    large = torch.randn(2**28, device="cuda")  # dense matmuls would hit the power limit, and slow down once cured

    def loss(model, batch):
        for _ in range(passes):
            large.neg_()
        if host_s:
            torch.cuda.synchronize()
            spin(host_s)
        return model(batch[:1]).square().mean()

    return Workload(nn.Linear(1, 1), range(100_000), loss, collate=lambda samples: row)
