"""An overlay without privileges cannot rename a folder, nor move anything from one of its parts to another."""

import errno
import os
import shutil
from pathlib import Path
from typing import Any

from scalesweep.trainables.hooks.patcher import Function, around


def _rename(original: Function, source: Any, target: Any, **options: Any) -> None:
    """Then it copies, as `mv` does."""
    try:
        return original(source, target, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or options:
            raise
    old, draft = Path(os.fsdecode(source)), Path(os.fsdecode(target) + f".{os.getpid()}.moving")
    is_folder = old.is_dir() and not old.is_symlink()
    if is_folder:
        shutil.copytree(old, draft, symlinks=True)
    else:
        shutil.copy2(old, draft, follow_symlinks=False)
    original(draft, target)
    return shutil.rmtree(old) if is_folder else old.unlink()


def patch() -> None:
    for name in ("rename", "replace"):
        around(os, name)(_rename)
