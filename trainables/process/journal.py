"""On a host without overlays: undoes a trial's changes, from the copies that `hooks/backups.py` made."""

import contextlib
import os
import shutil
from pathlib import Path

from scalesweep.trainables.hooks.backups import COPY, NAME
from scalesweep.trainables.process.traces import Traces


def files(top: Path) -> list[Path]:
    """All that is not a folder, at or under a path."""
    paths = top.rglob("*") if top.is_dir() and not top.is_symlink() else [top]
    return [path for path in paths if path.is_symlink() or (path.exists() and not path.is_dir())]


def restore(backups: Path, traces: Traces, caches: list[Path]) -> None:
    copies = {(entry / NAME).readlink(): entry / COPY for entry in backups.iterdir() if (entry / NAME).is_symlink()}
    new = {path for path, copy in copies.items() if not os.path.lexists(copy)}
    for path in new:
        if new.isdisjoint(path.parents) and not any(map(path.is_relative_to, caches)):
            with contextlib.suppress(OSError):
                _remove(path, traces)
    for path in sorted(copies.keys() - new):
        if new.isdisjoint(path.parents):
            with contextlib.suppress(OSError):
                _put_back(copies[path], path)


def _remove(top: Path, traces: Traces) -> None:
    found = files(top)
    wanted = traces.downloads({path: path.lstat() for path in found})
    for path in set(found) - set(wanted):
        path.unlink()
    if not wanted and top.is_dir():
        shutil.rmtree(top)


def _put_back(copy: Path, path: Path) -> None:
    if copy.is_dir() and not copy.is_symlink():
        path.mkdir(exist_ok=True)
        return
    if copy.is_symlink() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif path.is_file() and path.stat().st_mtime_ns == copy.stat().st_mtime_ns:
        return
    shutil.copy2(copy, path, follow_symlinks=False)
