"""How long the device really computes in a step."""

import time
from collections.abc import Generator
from typing import Any

import torch
from torch.autograd.profiler import profile  # torch.profiler's would take a second to import the compiler

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.probes.replay import Stopwatch


def on_card(run: Run, step_s: float, most: int) -> Generator[None, None, float | None]:
    """Milliseconds in which some compute kernel ran, from a few profiled steps. None where it cannot be profiled."""
    steps = int(run.peers.agree([max(1, min(most, int(0.1 / step_s)))])[0])
    if torch.autograd._profiler_enabled():  # the script's own
        yield from _pass(steps)
        return None
    torch.cuda.synchronize()
    run.iterations.pauses.clear()
    with profile(use_device="cuda", use_cpu=False, use_kineto=True) as profiled:
        yield from _pass(steps)
        torch.cuda.synchronize()
    assert profiled.kineto_results
    spans = sorted(
        (event.start_ns(), event.start_ns() + event.duration_ns())
        for event in profiled.kineto_results.events()
        if is_compute(event, run.clock.device)
    )
    busy = reached = 0
    for begin, end in spans:  # kernels on different streams overlap
        busy += max(0, end - max(begin, reached))
        reached = max(reached, end)
    return busy / 1e6 / steps if spans and not run.iterations.pauses else None


def is_on_card(event: Any) -> bool:
    is_annotation = getattr(event, "is_user_annotation", bool)()
    return event.device_type() == torch.autograd.DeviceType.CUDA and not is_annotation


def is_compute(event: Any, device: torch.device) -> bool:
    if not is_on_card(event) or event.device_index() != device.index:
        return False
    return not event.name().startswith(("Memcpy HtoD", "Memcpy DtoH", "nccl"))


def _pass(steps: int) -> Generator[None, None, None]:
    for _ in range(steps):
        yield


def on_cpu(run: Run, stopwatch: Stopwatch, patches: Patches) -> Generator[None, None, float | None]:
    """Milliseconds in the models, backward passes and optimizers, for a script whose batches cannot be replayed."""
    spent = 0.0
    timing = False

    def timed(plain: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal spent, timing
            if timing or not torch.is_grad_enabled():
                return plain(*args, **kwargs)
            timing, began = True, time.monotonic()
            try:
                return plain(*args, **kwargs)
            finally:
                timing, spent = False, spent + time.monotonic() - began

        return call

    patches.add(run.steps.around_backward, lambda backward, *args, **kwargs: timed(backward)(*args, **kwargs))
    for model in run.models.all:
        patches.set(model, "call", timed(model.call))
    for optimizer in run.steps.stepped:
        patches.set(optimizer, "step", timed(optimizer.step))
    steps = stopwatch.length()
    yield
    spent = 0
    yield from _pass(steps)
    return 1000 * spent / steps if run.trained() else None
