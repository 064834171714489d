"""Tells the user's code from libraries'."""

import ast
import functools
import linecache
import re
import sys
import sysconfig
import traceback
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
    if re.search(r"(_propagate|_edge_updater|/torch_geometric\.nn\.\w+)_\w{8}\.py$", file):  # from its templates
        return "torch_geometric"
    return STANDARD if file.startswith((sysconfig.get_path("stdlib"), "<")) else None


@functools.cache
def syntax(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


@dataclass(frozen=True)
class Site:
    file: str
    line: int

    def text(self) -> str:
        return linecache.getline(self.file, self.line)


def stack() -> list[FrameType]:
    """The user's frames, from the innermost out."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if owner(frame.f_code.co_filename) is None]


def here() -> Site | None:
    return next((Site(frame.f_code.co_filename, frame.f_lineno) for frame in stack()), None)


def shown(file: str, folder: str) -> str:
    """A file as the results name it."""
    return str(Path(file).relative_to(folder)) if Path(file).is_relative_to(folder) else file


def caller(passing: str | None = None) -> FrameType:
    """The innermost frame that is neither ours nor of that file."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(each for each in frames if owner(file := each.f_code.co_filename) != OURS and file != passing)
