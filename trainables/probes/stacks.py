"""Says of a sampled stack which of the user's lines it belongs to, and which part of the step."""

import functools
import linecache
import re
from pathlib import Path
from typing import NamedTuple

from scalesweep.trainables.probes.sampler import Frame, Stack
from scalesweep.trainables.training.origins import OURS, STANDARD, owner
from scalesweep.trainables.vocabulary.parts import Part

_FILES = {
    Part.COMPILING: ("torch/_dynamo/convert_frame",),
    Part.CHECKPOINT: ("torch/serialization", "safetensors/", "torch/distributed/checkpoint/"),
    Part.LOADING: ("torch/utils/data/dataloader", "torch/utils/data/_utils/worker", "trainables/resident"),
    Part.BACKWARD: ("torch/autograd/__init__", "torch/autograd/graph"),
    Part.OPTIMIZER: ("torch/optim/", "torch/amp/grad_scaler", "torch/nn/utils/clip_grad", "torch/distributed/optim/"),
    Part.FORWARD: ("torch/_dynamo/eval_frame", "torch/amp/autocast"),
    Part.EXCHANGE: ("torch/distributed/distributed_c10d",),
}
_OF_MODULES = {"_call_impl": Part.FORWARD, "_wrapped_call_impl": Part.FORWARD, "zero_grad": Part.OPTIMIZER}
_DECORATOR = re.compile(r"<locals>|\b_?(wrap(per|ped)\w*|inner\w*|decorat\w+)$")


class Place(NamedTuple):
    frame: Frame | None  # the user's innermost
    call: str | None  # the library function that it was in
    part: Part
    in_module: bool = False  # somewhere inside a module's call


@functools.cache
def part_of(file: str, function: str) -> Part | None:
    if file.endswith("/torch/nn/modules/module.py"):
        return _OF_MODULES.get(function)
    return next((part for part, names in _FILES.items() if any(f"/{name}" in file for name in names)), None)


def is_between_steps(stack: Stack) -> bool:
    """In the probe's own code. A forked worker may still have such frames from its parent."""
    functions = {frame.name for frame in stack}
    return not stack or ("_on_step" in functions and "_worker_loop" not in functions)


def place(stack: Stack) -> Place | None:
    """None for time that only the probe takes. Time in the loader's own code has no frame."""
    ours = {frame.name: at for at, frame in enumerate(stack) if owner(frame.file) == OURS}
    if "_wait_for_card" in ours:
        return None
    parts = [part_of(frame.file, frame.name) for frame in stack]
    if (cut := ours.get("_without_gradients")) and Part.COMPILING not in parts:
        return Place(_split(stack[:cut])[0], None, Part.VALIDATION)
    if Part.LOADING in parts:
        frame, inner = _split(stack[parts.index(Part.LOADING) :])  # a forked worker still has its parent's frames
        is_torchs = frame is None and all(owner(each.file) in ("torch", STANDARD) for each in inner)
        return Place(frame, _call(frame, inner), Part.BATCHING if is_torchs else Part.LOADING)
    frame, inner = _split(stack)
    if "_vote" in ours:  # a lever's own exchange, which stands in for DDP's
        return Place(frame, None, Part.BACKWARD)
    for part in (Part.COMPILING, Part.CHECKPOINT):
        if part in parts:
            return Place(frame, _call(frame, inner), part)
    return Place(frame, _call(frame, inner), _work(frame, inner, parts), Part.FORWARD in parts)


def fetching(found: Place, stack: Stack) -> Place:
    """Loading in a library's dataset has no frame of its own. This gives it the line that fetches."""
    return found._replace(frame=found.frame or _split(stack)[0])


def _work(frame: Frame | None, inner: list[Frame], parts: list[Part | None]) -> Part:
    called = [part for each in inner if (part := part_of(each.file, each.name))]
    if called and (called[-1] != Part.EXCHANGE or len(set(called)) == 1):
        return called[-1]
    if called:  # as DDP and FSDP exchange by themselves
        return called[0]
    around = next(filter(None, reversed(parts)), None)
    if around == Part.OPTIMIZER or (around == Part.BACKWARD and frame and frame.name == "backward"):
        return around  # the user's own optimizer, or autograd function
    return Part.OTHER


def _split(stack: Stack) -> tuple[Frame | None, list[Frame]]:
    """The user's innermost frame, and the libraries' frames inside it."""
    last = max((at for at, frame in enumerate(stack) if owner(frame.file) is None), default=-1)
    return stack[last] if last >= 0 else None, [frame for frame in stack[last + 1 :] if owner(frame.file) != OURS]


def _call(frame: Frame | None, inner: list[Frame]) -> str | None:
    """The function that the user's line names. Else where the stack entered its last third-party package, or torch."""
    written = re.findall(r"(\w+)\(", linecache.getline(frame.file, frame.line)) if frame else []
    packages = [package for each in inner if (package := owner(each.file)) not in ("torch", STANDARD)]
    entries = [each for each in inner if not packages or owner(each.file) == packages[-1]]
    plain = [each for each in entries if not _DECORATOR.search(each.function)]
    named = [each for each in inner if each.name in written]
    entry = next(iter(named or [each for each in plain if packages or each.name[0] not in "_<"] or plain), None)
    if entry is None:
        return None
    package = owner(entry.file)
    return f"{Path(entry.file).stem if package == STANDARD else package}.{entry.function}"
