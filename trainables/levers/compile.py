"""`torch.compile` around each model's training calls, or none at all."""

import os
import sys
from typing import Any

import torch

from scalesweep.trainables.attach.models import Model
from scalesweep.trainables.attach.patching import Function
from scalesweep.trainables.attach.run import Run


def apply(run: Run, on: bool) -> None:
    if on:
        run.models.on_new.append(_compile)
    else:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"


def _compile(model: Model) -> None:
    def wrap(plain: Function) -> Function:
        compiled = torch.compile(plain)

        def call(*args: Any, **kwargs: Any) -> Any:
            # Validation is left out of the rate, and compiling it would only make the trial longer.
            return (compiled if torch.is_grad_enabled() else plain)(*args, **kwargs)

        return call

    if not model.is_compiled():
        model.wrap_inner(wrap)
        model.is_opaque = model.was_compiled = True


def observe(run: Run) -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    has_compiled = bool(dynamo and dynamo.counters["stats"]["unique_graphs"])
    models = run.models.trained()
    # An optimizer may be all that was compiled.
    return has_compiled and (not models or run.steps.is_compiled or any(each.is_compiled() for each in models))
