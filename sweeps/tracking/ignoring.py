"""Keeps what a sweep writes out of `git status`."""

import contextlib
import re
import subprocess
from pathlib import Path


def ignore(path: Path) -> None:
    """Only what does not exist yet, and so is ours. A .gitignore would also keep it from `ray rsync-down`."""
    if path.exists():
        return
    near = next(folder for folder in path.parents if folder.exists())
    with contextlib.suppress(OSError, ValueError, subprocess.CalledProcessError):
        asked = ["git", "rev-parse", "--show-prefix", "--git-path", "info/exclude"]
        prefix, file = subprocess.check_output(asked, cwd=near, text=True, stderr=subprocess.DEVNULL).splitlines()
        pattern = re.sub(r"[][*?\\ ]", r"\\\g<0>", f"/{prefix}{path.relative_to(near)}")
        (excludes := near / file).parent.mkdir(exist_ok=True)
        with excludes.open("a+") as lines:
            lines.seek(0)
            if pattern not in (text := lines.read()).splitlines():
                lines.write("\n" * (text[-1:] not in "\n") + pattern + "\n")
