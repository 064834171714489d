"""Tells the user's code from libraries', and notes which of its lines made a loader or turned a switch on."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from scalesweep.trainables.attach.patching import Function, after_import, around

if TYPE_CHECKING:
    from scalesweep.trainables.attach.run import Run

OURS, STANDARD = "scalesweep", "python"
_TRAINABLES = f"{Path(__file__).parents[1]}/"
_LOADER_SITE = "_scalesweep_site"


@functools.cache
def owner(file: str) -> str | None:
    """The package that a file belongs to, or None if it is the user's."""
    if file.startswith(_TRAINABLES):
        return None if file.startswith(f"{_TRAINABLES}workloads/") else OURS
    if installed := re.search(r"/(?:site|dist)-packages/(\w+)", file):
        return installed[1]
    if "/torchinductor_" in file:
        return "torch"
    return STANDARD if file.startswith((sysconfig.get_path("stdlib"), "<")) else None


@functools.cache
def syntax(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    library: str | None = None  # that made the call, on behalf of this line
    call_end: tuple[int | None, int | None] | None = None  # line and column, since a line may hold several calls


def stack() -> tuple[list[FrameType], str | None]:
    """The user's frames from the innermost out, and the library that the innermost is waiting for."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    library = None
    while frame:
        package = owner(frame.f_code.co_filename)
        if package is None:
            frames.append(frame)
        elif not frames and package not in ("torch", OURS, STANDARD):
            library = package
        frame = frame.f_back
    return frames, library


def here() -> Site | None:
    frames, library = stack()
    return Site(frames[0].f_code.co_filename, frames[0].f_lineno, library) if frames else None


def _this_call() -> Site | None:
    """Like `here`, with the end of the call, which takes a pass over the frame's code to find."""
    frames, library = stack()
    if not frames:
        return None
    frame = frames[0]
    _, line, _, column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return Site(frame.f_code.co_filename, frame.f_lineno, library, (line, column))


def shown(file: str, folder: str) -> str:
    """A file as the results name it."""
    return str(Path(file).relative_to(folder)) if Path(file).is_relative_to(folder) else file


def of_loader(run: Run) -> Site | None:
    """Where the training's loader was made."""
    return getattr(run.passes.loader(), _LOADER_SITE, None)


def watch(run: Run) -> dict[str, Site | None]:
    """The result fills as the script runs: by axis, and for pauses, the first line that asked for it."""
    found: dict[str, Site | None] = {}

    def note(name: str, holder: Any, function: str) -> None:
        @around(holder, function)
        def call(original: Function, *args: Any, **kwargs: Any) -> Any:
            given = next(iter((*args, *kwargs.values())), None)
            if not is_dynamo_compiling() and given is not False and not found.get(name):
                found[name] = here()
            return original(*args, **kwargs)

    cudnn = vars(type(torch.backends.cudnn))
    note("detect_anomaly", torch, "set_anomaly_enabled")
    note("deterministic", torch, "use_deterministic_algorithms")
    note("deterministic", cudnn["deterministic"], "setter")
    note("cudnn_benchmark", cudnn["benchmark"], "setter")
    note("threads", torch, "set_num_threads")
    note("checkpoint", torch, "save")
    after_import("safetensors.torch")(lambda module: note("checkpoint", module, "save_file"))
    note("validation", torch.nn.Module, "eval")
    for pause in ("checkpoint", "validation"):  # what came before the training is none
        run.after_step[1].append(functools.partial(found.pop, pause, None))
    run.loaders.on_create.append(lambda arguments: vars(arguments["self"]).update({_LOADER_SITE: _this_call()}))
    return found
