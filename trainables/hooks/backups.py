"""On a host without overlays: copies each file before Python code changes it. `process/journal.py` puts it back."""

import hashlib
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scalesweep.trainables.hooks.patcher import Function, after_import, around

NAME, COPY = "name", "copy"  # in the folder of each path; there is no copy of what did not exist
_local = threading.local()


def keep(path: str, backups: str) -> None:
    if getattr(_local, "busy", False):
        return
    _local.busy = True
    try:
        for each in {Path(path), Path(path).resolve()}:
            _copy(each, Path(backups))
    finally:
        _local.busy = False


def _copy(path: Path, backups: Path) -> None:
    entry = backups / hashlib.sha256(os.fsencode(path)).hexdigest()
    try:
        entry.mkdir()
    except FileExistsError:  # the first copy is the original
        return
    if path.is_symlink() or path.is_file():
        shutil.copy2(path, entry / COPY, follow_symlinks=False)
    elif path.is_dir():
        (entry / COPY).mkdir()
    elif path.exists():
        return
    (entry / NAME).symlink_to(path)  # last, so that a copy that was cut short is never put back


def patch(writing: Callable[[Any], None]) -> None:
    """Tells `writing` of each change that does not go through `open`."""

    def located(path: Any, folder: int | None) -> Path:
        return Path(Path(f"/proc/self/fd/{folder}").readlink() if folder is not None else "", os.fsdecode(path))

    def change(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, int):
            writing(located(path, kwargs.get("dir_fd")))
        return original(path, *args, **kwargs)

    def move(original: Function, source: Any, target: Any, **kwargs: Any) -> Any:
        origin = located(source, kwargs.get("src_dir_fd"))
        for path in (origin, located(target, kwargs.get("dst_dir_fd")), *origin.rglob("*")):
            writing(path)
        return original(source, target, **kwargs)

    def link(original: Function, source: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        writing(target)
        return original(source, target, *args, **kwargs)

    def connect(original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
        for ending in ("", "-wal", "-shm", "-journal") if database != ":memory:" else ():
            writing(os.fsdecode(database).removeprefix("file:").partition("?")[0] + ending)
        return original(database, *args, **kwargs)

    def create(original: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & (os.O_WRONLY | os.O_RDWR):
            writing(located(path, kwargs.get("dir_fd")))
        return original(path, flags, *args, **kwargs)

    after_import("sqlite3")(lambda module: around(module, "connect")(connect))
    for name in ("remove", "unlink", "rmdir", "mkdir", "truncate"):
        around(os, name)(change)
    for name, wrapper in {"rename": move, "replace": move, "symlink": link, "link": link, "open": create}.items():
        around(os, name)(wrapper)  # type: ignore[arg-type]
