"""Writes down what a process reads, writes, imports and takes from the environment, for the supervisor.

An audit hook would see more, but it cannot be removed, and runs at each `id()`: hundreds of times in a step.
"""

import builtins
import importlib.machinery
import io
import json
import os
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path
from typing import Any

from scalesweep.trainables.hooks import backups
from scalesweep.trainables.hooks.patcher import Function, after_import, around
from scalesweep.trainables.vocabulary.job import RankSetup

FILE = "trail"  # in the mailbox: a line of JSON for each of the kinds below
READ, WROTE, MISSED, VARIABLE = "read", "wrote", "missed", "variable"
READY, SAVED = "ready", "saved"  # times: the script has its data; it is about to save a model
_ALIKE = 64  # files read, of one suffix; a dataset has no end of them
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
_OURS = (f"{Path(__file__).parents[1]}/",)
_GO_BETWEENS = ("os", "posixpath", "genericpath", "pathlib", "collections.abc", "configparser", __package__ or "")
_INSTALLED = ("/site-packages/", "/dist-packages/")


class Trail:
    def __init__(self, setup: RankSetup) -> None:
        self._path, self._backups = Path(setup.mailbox, FILE), setup.backups
        self._untold = ("/proc/", "/sys/", "/dev/", setup.mailbox, *_OURS)
        self._seen: set[tuple[str, Any]] = set()
        self._alike: Counter[str] = Counter()
        self._is_traced = lambda: False
        self._os_open = os.open
        self._patch_files()
        self._patch_variables()
        if self._backups:
            backups.patch(self.writing)
        after_import("torch")(lambda torch: setattr(self, "_is_traced", torch.compiler.is_dynamo_compiling))

    def note(self, kind: str, what: Any) -> None:
        if (kind, what) not in self._seen:
            self._seen.add((kind, what))
            file = self._os_open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)  # the script may close any other
            os.write(file, json.dumps([kind, what]).encode() + b"\n")
            os.close(file)

    def moment(self, kind: str) -> None:
        time.sleep(0.01)  # files' times come from a clock that ticks more slowly than this one
        self.note(kind, time.time())
        time.sleep(0.01)

    def _absolute(self, file: Any) -> str | None:
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100  (a Path would cost each opened file 5 µs)
        if path.startswith(self._untold) and (
            not path.startswith("/dev/shm/") or path.startswith(str(self._path.parent))
        ):
            return None
        return None if _is_standard(path) else path

    def writing(self, file: Any) -> None:
        if (path := self._absolute(file)) and (WROTE, path) not in self._seen:
            self.note(WROTE, path)
            if self._backups:
                backups.keep(path, self._backups)

    def _reading(self, file: Any) -> None:
        suffix = str(file).rpartition("/")[2].rpartition(".")
        kind = suffix[2] if suffix[0] else ""
        if kind != "py" and self._alike[kind] >= _ALIKE:
            return
        if (path := self._absolute(file)) and (READ, path) not in self._seen:
            self._alike[kind] += not any(part in path for part in _INSTALLED)
            self.note(READ, path)

    def _missing(self, file: Any) -> None:
        if len(self._seen) < 100_000 and _asked_by_user() and (path := self._absolute(file)):
            self.note(MISSED, path)

    def _patch_files(self) -> None:
        def opening(original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if "r" not in mode or "+" in mode:
                self.writing(file)
            try:
                opened = original(file, mode, *args, **kwargs)
            except FileNotFoundError:
                self._missing(file)
                raise
            if "r" in mode:
                self._reading(file)
            return opened

        around(builtins, "open")(opening)
        vars(io)["open"] = vars(builtins)["open"] = staticmethod(open)  # like the original, it binds to no class

        @around(io, "open_code")
        def running(original: Function, path: str) -> Any:
            self._reading(path)
            return original(path)

        @around(importlib.machinery.SourceFileLoader, "get_code")
        def importing(original: Function, loader: Any, name: str) -> Any:
            self._reading(loader.path)
            return original(loader, name)

        def looking(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
            found = original(path, *args, **kwargs)
            if not found and not self._is_traced():
                self._missing(path)
            return found

        for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
            around(owner, name)(looking)

    def _patch_variables(self) -> None:
        @around(type(os.environ), "__getitem__")
        def get(original: Function, variables: Any, name: Any) -> Any:
            if not self._is_traced() and (VARIABLE, name) not in self._seen and _asked_by_user():
                self.note(VARIABLE, os.fsdecode(name))
            return original(variables, name)

    def note_program(self) -> None:
        """Python reads the main script without `open`."""
        for word in getattr(sys, "orig_argv", ())[1:]:
            if len(word) < 4096 and os.access(word, os.R_OK) and Path(word).is_file():
                self._reading(word)
                return


def _is_standard(path: str) -> bool:
    return path.startswith(_STANDARD) and not any(part in path for part in _INSTALLED)


def _is_not_users(path: str) -> bool:
    return _is_standard(path) or path.startswith(_OURS)


def _asked_by_user() -> bool:
    """Libraries ask for hundreds of files and variables that have no bearing on the training."""
    frame: Any = sys._getframe(1)
    while (
        frame
        and _is_not_users(frame.f_code.co_filename)
        and str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS)
    ):
        if frame.f_code.co_name in ("__iter__", "copy", "update", "makedirs"):  # of all variables, or all folders
            return False
        frame = frame.f_back
    if frame is None or _is_not_users(name := frame.f_code.co_filename):
        return False
    return "/omegaconf/" in name or not any(part in name for part in _INSTALLED)
