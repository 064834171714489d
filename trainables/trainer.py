"""The one training step, with a point's settings applied to a workload."""

import contextlib
from collections import deque
from typing import Any

import torch
from torch import nn

from scalesweep.trainables import batches, precision, strategies
from scalesweep.trainables.job import Job, TrialError
from scalesweep.trainables.workload import Workload


class Trainer:
    def __init__(self, workload: Workload, job: Job, devices: list[torch.device]) -> None:
        settings, model = job.settings, workload.model.train()
        self.device = devices[0]
        self.accumulate: int = settings["accumulate"]
        self.non_blocking = False
        self.flags: list[str] = []
        self._loss, self._read_loss, self._channels_last = (
            workload.loss,
            settings["read_loss"],
            settings["channels_last"],
        )
        self._losses: deque[torch.Tensor] = deque(maxlen=8)
        self._stepped = self._gradients_used = False

        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise TrialError("The model has no trainable parameters. Unfreeze some.")
        if self._channels_last:
            images = [parameter for parameter in model.parameters() if parameter.dim() in batches.CHANNELS_LAST]
            for weight in images:
                weight.data = weight.data.to(memory_format=batches.CHANNELS_LAST[weight.dim()])
            self.flags += ["no_effect:channels_last"] * (not images)
        if settings["sync_batchnorm"] and not any(
            isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules()
        ):
            self.flags.append("no_effect:sync_batchnorm")
        self.model = strategies.distribute(model, job, devices)
        self.forward: Any = torch.compile(self.model) if settings["compile"] else self.model

        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.gradient_bytes = sum(parameter.numel() * parameter.element_size() for parameter in trainable)
        self.optimizer = workload.optimizer(trainable) if workload.optimizer else torch.optim.SGD(trainable, lr=1e-3)
        self.dtype = precision.AUTOCAST.get(settings["precision"])
        self._scaler = torch.amp.GradScaler(self.device.type) if settings["precision"] == "fp16" else None
        if self._scaler:
            self.optimizer.register_step_post_hook(lambda *_: setattr(self, "_stepped", True))

    def place(self, batch: Any) -> Any:
        return batches.to_device(batch, self.device, self.non_blocking, self._channels_last)

    def backward(self, batch: Any, exchange: bool) -> None:
        """One forward and backward pass."""
        with contextlib.nullcontext() if exchange else strategies.keep_gradients(self.model):
            batch = self.place(batch)
            if self._gradients_used:  # freed any sooner, they let malloc shrink the heap at every step on CPU
                self.optimizer.zero_grad()
                self._gradients_used = False
            with torch.autocast(self.device.type, self.dtype) if self.dtype else contextlib.nullcontext():
                loss = self._loss(self.forward, batch)
            if not isinstance(loss, torch.Tensor):
                raise TrialError(f"The Workload's loss returned a {type(loss).__name__}. Return a scalar tensor.")
            if loss.dim():
                loss = loss.mean()  # DataParallel gathers one loss per card from a model that computes its own
            if self.accumulate > 1:
                loss = loss / self.accumulate
            (self._scaler.scale(loss) if self._scaler else loss).backward()
        self._losses.append(loss.detach())

    def update(self) -> bool:
        """Ends a step. False if the gradient scaler left the optimizer out."""
        self._stepped = self._scaler is None
        if self._scaler:
            self._scaler.step(self.optimizer)
            self._scaler.update()
        else:
            self.optimizer.step()
        self._gradients_used = True
        if self._read_loss:
            self._losses[-1].item()
        return self._stepped

    def loss_is_finite(self) -> bool:
        return bool(torch.stack([loss.float() for loss in self._losses]).isfinite().all())
