"""Lives inside a user's script and tells the meter of its optimizer steps."""

import contextlib
import importlib.util
import math
import time
from collections import Counter, deque
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from scalesweep.trainables import runtime
from scalesweep.trainables.job import Invalid, Job, Report, TrialError
from scalesweep.trainables.kernels import KernelTimer
from scalesweep.trainables.script import overrides, start
from scalesweep.trainables.script.loaders import Delivery, Loaders
from scalesweep.trainables.script.patching import around
from scalesweep.trainables.script.peers import Peers
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.timing.meter import Meter, Next
from scalesweep.trainables.timing.window import Rhythm

_SUCCESSION = 50  # steps of other optimizers after which the one being counted is taken to have retired


def install() -> None:
    job, rank, mailbox = start.inherited()
    overrides.apply(job)
    Watcher(job, rank, mailbox).patch()


class Watcher:
    def __init__(self, job: Job, rank: int, mailbox: str) -> None:
        self._job, self._rank, self._mailbox = job, rank, mailbox
        self._loaders, self._peers = Loaders(), Peers(job, self._abort)
        self._optimizer: Any = None  # a step is a step of the first optimizer to take one
        self._parameters: list[torch.Tensor] = []
        self._steps = self._other_steps = self._unfed = self._backwards = 0
        self._first_backward: float | None = None
        self._losses: deque[torch.Tensor] = deque(maxlen=8)
        self._half: torch.dtype | None = None
        self._shapes: Counter[tuple[int, int]] = Counter()  # (batches, the largest of them) per step
        self._report: Report | None = None
        self._kernels: tuple[KernelTimer, int] | None = None

    def patch(self) -> None:
        register_optimizer_step_post_hook(lambda optimizer, *_: self._on_optimizer(optimizer, skipped=False))

        @around(torch.autograd, "backward")
        def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            self._loaders.settle()
            self._backwards += 1
            self._first_backward = self._first_backward or time.monotonic()
            if self._steps % 8 == 0 and isinstance(tensors, torch.Tensor) and not tensors.dim():
                self._losses.append(tensors.detach())
            return original(tensors, *args, **kwargs)

        @around(torch.amp.GradScaler, "step")
        def scaled_step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            before = self._steps, self._other_steps
            result = original(scaler, optimizer, *args, **kwargs)
            if before == (self._steps, self._other_steps):
                self._on_optimizer(optimizer, skipped=True)
            return result

        @around(torch.autocast, "__init__")
        def autocast(original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
            original(context, *args, **kwargs)
            if context._enabled and context.device == self._job.device and context.fast_dtype.itemsize == 2:
                self._half = context.fast_dtype

        @around(torch.nn.Module, "train")
        def train(original: Any, module: Any, mode: bool = True) -> Any:
            if module.training != mode and any(
                own is p for p in self._parameters[:1] for own in module._parameters.values()
            ):
                self._loaders.note("train" if mode else "eval")
            return original(module, mode)

        def save(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._loaders.note("checkpoint")
            try:
                return original(*args, **kwargs)
            finally:
                self._loaders.note("train")

        around(torch, "save")(save)
        if importlib.util.find_spec("safetensors"):
            with contextlib.suppress(ImportError):
                around(importlib.import_module("safetensors.torch"), "save_file")(save)

    def _abort(self, error: TrialError) -> NoReturn:
        """Never by an exception, which the script might catch."""
        runtime.send(runtime.failure(self._rank, error), self._mailbox)
        runtime.linger()

    def _on_optimizer(self, optimizer: Any, skipped: bool) -> None:
        try:
            first = optimizer.param_groups[0]["params"][:1]
            # Frameworks wrap optimizers, so know the counted one by its parameters.
            if self._optimizer is None or not (first and first[0] is self._parameters[0]):
                self._other_steps += 1
                if self._optimizer is not None and self._other_steps < _SUCCESSION + len(self._parameters) * 10:
                    return
                self._adopt(optimizer)
            self._other_steps = 0
            self._steps += 1
            if self._report:
                self._loaders.collect()
                self._profile()
            else:
                self._step(skipped)
        except TrialError as error:
            self._abort(error)

    def _adopt(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self._loaders.meter:
            self._loaders.meter.disturb()
            return
        device = self._parameters[0].device
        if device.type != self._job.device:
            raise Invalid(f"The script trains on {device.type}, not {self._job.device}. Pass --device {device.type}.")
        self._rank = dist.get_rank() if dist.is_initialized() else self._rank
        self._peers.check_count()
        began = self._loaders.first_fetch or self._first_backward or time.monotonic()
        self._loaders.settle()
        give_up_below = self._job.give_up_below / self._job.settings["gpus"] * self._peers.cards
        self._loaders.meter = Meter(Clock(device), self._job.measure, list, give_up_below, time.monotonic() - began)
        runtime.send(Report(self._rank, "running"), self._mailbox)

    def _step(self, skipped: bool) -> None:
        meter, delivery = self._loaders.meter, self._loaders.collect()
        assert meter
        backwards, self._backwards = self._backwards, 0
        self._unfed = 0 if delivery.sizes else self._unfed + 1
        if delivery.sizes:
            self._shapes[len(delivery.sizes), max(delivery.sizes)] += 1
        if delivery.first or (delivery.sizes and self._steps <= 4):
            meter.rhythm = self._rhythm()
        verdict = meter.step(self._samples(delivery, backwards), delivery.wait, delivery.first, skipped)
        self._loaders.drain |= verdict is Next.DRAIN
        if verdict is Next.STOP:
            self._finish(meter)

    def _usual(self) -> tuple[int, int]:
        """Batches in a step and their size. Of equally common shapes, the later: the first may have read ahead."""
        return max(reversed(self._shapes), key=lambda shape: self._shapes[shape])

    def _samples(self, delivery: Delivery, backwards: int) -> int:
        current, settings = self._loaders.current, self._job.settings
        if current is None:
            if not settings["batch_per_gpu"]:
                raise Invalid(
                    "The script has no DataLoader to count samples from. Give its batch as grid.batch_per_gpu."
                )
            return int(settings["batch_per_gpu"] * (settings["accumulate"] or 1) * self._peers.cards)
        if current.exhausted and self._unfed >= 3 and self._loaders.meter:  # it kept the batches, as `cycle` does
            if self._unfed == 3:
                self._loaders.meter.disturb()
                self._loaders.meter.rhythm = Rhythm(0, math.inf)
            count, size = self._usual()
            return min(count, max(1, backwards)) * size
        return sum(delivery.sizes)

    def _rhythm(self) -> Rhythm:
        assert self._loaders.current
        loader, (count, _) = self._loaders.current.loader, self._usual()
        epoch = None
        with contextlib.suppress(TypeError, NotImplementedError):
            epoch = len(loader) / count
        return Rhythm(loader.num_workers // math.gcd(loader.num_workers, count), epoch)

    def _finish(self, meter: Meter) -> None:
        report, device, gpus = meter.report(self._rank), meter.clock.device, self._job.settings["gpus"]
        weights = self._parameters[0].dtype
        current = self._loaders.current
        found = overrides.in_effect(
            current.loader if current else None, self._half or (weights if weights.itemsize == 2 else None)
        )
        if current:
            count, size = self._usual()
            found |= {
                "batch_per_gpu": size // self._peers.cards,
                "global_batch": count * size * gpus // self._peers.cards,
            }
            report.figures["accumulate"] = count
        self._peers.check_exchange(self._parameters)
        overrides.verify(self._job, found)
        report.figures |= found | runtime.describe(device)
        report.figures["gradient_mib"] = sum(parameter.nbytes for parameter in self._parameters) / 2**20
        if self._peers.cards > 1:
            report.figures["strategy"] = "dp"
        report.flags += ["watched"] + ["nonfinite_loss"] * (not all(loss.isfinite() for loss in self._losses))
        report.gpus = self._peers.cards
        # Only the first rank's clock is used, so a profile on any other could slow a window that counts.
        report.final = not (self._job.probe and device.type == "cuda" and self._rank == 0)
        self._report = report
        runtime.send(report, self._mailbox)
        if not report.final:
            self._kernels = KernelTimer(), self._steps

    def _profile(self) -> None:
        if self._kernels and self._report:
            timer, began = self._kernels
            if (steps := self._steps - began) >= min(10, 100 / self._report.figures["step_ms"]):
                self._kernels, self._report.final = None, True
                self._report.figures["kernel_ms"] = timer.stop_ms(steps)
                runtime.send(self._report, self._mailbox)
