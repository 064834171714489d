"""Sees the script turn to validation or to a checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from scalesweep.trainables.hooks.patcher import Function, after_import, around
from scalesweep.trainables.live.iterations import CHECKPOINT, EVAL, TRAIN, Iterations
from scalesweep.trainables.training import batches
from scalesweep.trainables.training.steps import Steps


def watch(iterations: Iterations, steps: Steps, saving: Callable[[Any, bool], None]) -> None:
    """`saving` is told the file, and whether a model is going into it."""
    mode = TRAIN

    @around(torch.nn.Module, "train")
    def train(original: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal mode
        before, result = module.training, original(module, *args, **kwargs)
        if is_dynamo_compiling() or module.training == before or (first := steps.first_weight()) is None:
            return result
        if any(own is first for own in module._parameters.values()):
            mode = TRAIN if module.training else EVAL
            iterations.note(mode)
        return result

    def save(original: Function, *args: Any, **kwargs: Any) -> Any:
        content, file, *_ = *args, *kwargs.values(), None, None
        saving(file, bool(steps.optimizers) or any(map(_is_model, batches.leaves(content, _is_model))))
        iterations.note(CHECKPOINT)
        try:
            return original(*args, **kwargs)
        finally:
            iterations.note(mode)

    around(torch, "save")(save)
    after_import("safetensors.torch")(lambda module: around(module, "save_file")(save))


def _is_model(content: Any) -> bool:
    return isinstance(content, torch.nn.Module) or (isinstance(content, dict) and hasattr(content, "_metadata"))
