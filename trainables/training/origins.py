"""Tells the user's code from libraries'."""

import ast
import functools
import linecache
import re
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

OURS, STANDARD = "scalesweep", "python"
_TRAINABLES = f"{Path(__file__).parents[1]}/"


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


def shown(file: str, folder: str) -> str:
    """A file as the results name it."""
    return str(Path(file).relative_to(folder)) if Path(file).is_relative_to(folder) else file
