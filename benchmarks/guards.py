"""What do guards and audits cost? python benchmarks/guards.py FOLDER

FOLDER holds the public mnist script and its data. Turns with the guards alternate, in one process, with turns in
which nothing is checked or counted. An audit is timed by itself, and spread over the
steps between two of them.
"""

import itertools
import runpy
import statistics
import sys
import tempfile
import time

import torch
import torchvision
from torch.optim.optimizer import _global_optimizer_post_hooks as step_hooks

from scalesweep.trainables.data.held import Held
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers import fused_optimizer
from scalesweep.trainables.process.applied import Applied
from scalesweep.trainables.vocabulary.axes import AXES
from scalesweep.trainables.vocabulary.job import APPLY, Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRAPHS = {"cuda_graphs": True} if DEVICE == "cuda" else {}


def mnist():
    tensors = torchvision.transforms.Compose([torchvision.transforms.ToTensor()])
    data = torchvision.datasets.MNIST(f"{sys.argv[1]}/examples/data", transform=tensors)
    options = {"shuffle": True, "num_workers": 1, "persistent_workers": True, "pin_memory": True, "drop_last": True}
    loader = torch.utils.data.DataLoader(data, 64, **options)
    model = runpy.run_path(f"{sys.argv[1]}/examples/mnist/main.py")["Net"]().to(DEVICE)
    return model, torch.optim.Adadelta(model.parameters()), itertools.chain.from_iterable(itertools.repeat(loader)), 10


def resnet50(reads_every=10):
    model, batch = torchvision.models.resnet50().to(DEVICE), torch.rand(96, 3, 224, 224, device=DEVICE)
    labels = torch.randint(1000, (96,), device=DEVICE)
    return model, torch.optim.SGD(model.parameters(), 1e-3, 0.9), itertools.repeat((batch, labels)), reads_every


def resnet50_reading_each_loss():
    return resnet50(1)


def turn(model, optimizer, batches, reads_every, steps):
    """Seconds a step. Reading the loss drains the card, so that the next guard cannot hide in its shadow."""
    began = time.perf_counter()
    for number, (x, y) in enumerate(itertools.islice(batches, steps)):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
        loss.backward()
        optimizer.step()
        if number % reads_every == 0:
            loss.item()
    loss.item()
    return (time.perf_counter() - began) / steps


def unguarded(patches, training):
    """Leaves the levers' own work, and nothing else of scalesweep."""
    (model,) = training.models.all
    module, layers = model.inner, model.layers[1:]
    kinds = model.notes["cuda_graphs"].kinds[model.state].values() if "cuda_graphs" in model.notes else ()
    if capture := next((kind.captures[0] for kind in kinds if kind.captures), None):
        patches.set(module, "_compiled_call_impl", lambda x: capture.replay(((x,), {}), [x]))
    else:
        patches.set(module, "_compiled_call_impl", lambda x, chain=model.chain(layers): chain(module, (x,), {}))  # noqa: B008
    patches.set(Held, "has", lambda *_: True)
    patches.set(fused_optimizer._Fused, "_is_sound", lambda *_: True)
    patches.set(torch.autograd, "backward", torch.autograd.backward.__wrapped__)
    patches.callback(step_hooks.update, dict(step_hooks))
    step_hooks.clear()


def measure(build, settings, steps, turns):
    job = Job(dict.fromkeys(AXES) | settings, DEVICE, ".", command=("python",), kind=APPLY)
    with tempfile.TemporaryDirectory() as mailbox, Patches() as levers:
        training, parts = Applied(job, mailbox, levers).training, build()
        every, training.audit_every = training.audit_every, 10**9
        turn(*parts, steps)
        pairs = []
        for _ in range(turns):
            guarded = turn(*parts, steps)
            with Patches() as patches:
                unguarded(patches, training)
                pairs.append((guarded, turn(*parts, steps)))
        step = statistics.median(bare for _, bare in pairs)
        guards = statistics.median(guarded / bare - 1 for guarded, bare in pairs)
        training.models.all[0].is_proven = False
        audit = turn(*parts, 1) - step
    print(
        f"{build.__name__} with {settings}: a step of {1000 * step:.2f} ms; guards add {guards:.2%}; an audit takes "
        f"{audit:.2f} s, or {audit / step / every:.2%}; in all {guards + audit / step / every:.2%}",
        training.tally.reasons,
    )


measure(mnist, {"cache": "device", "precision": "bf16"} | GRAPHS, 50, 60)
if DEVICE == "cuda":
    for build in (resnet50, resnet50_reading_each_loss):
        measure(build, {"precision": "bf16", "channels_last": True, "fused_optimizer": True} | GRAPHS, 10, 9)
