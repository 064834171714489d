"""`torch.compile` around each model's training calls, or none at all."""

import os
import sys
from typing import Any

import torch

from scalesweep.trainables.attach.models import Model
from scalesweep.trainables.attach.patching import Function
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit


def watch(run: Run) -> None:
    counts: list[int] = []

    def count() -> None:
        counts.append(_graphs())
        if len(set(counts)) == 4:
            run.flags.append("recompiles")

    for step in range(1, 5):
        run.after_step[step].append(count)


def _graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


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
    models = run.models.trained()
    # An optimizer may be all that was compiled.
    return _graphs() > 0 and (not models or run.steps.is_compiled or any(each.is_compiled() for each in models))


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    compiled = [(model, model.inner_name(name)) for model, name in sites.models()]
    return [
        edit
        for model, name in compiled
        if model.was_compiled
        for edit in sites.replacing_forward(model, name, f"{name}.forward = torch.compile({name}.forward)")
    ]
