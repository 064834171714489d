"""Lets a trial run a patched script without a change to the user's own."""

import contextlib
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from scalesweep.trainables.vocabulary.job import Job


def patched(job: Job, scratch: Path) -> Job:
    """The job in a tree under `scratch`, whose every entry but the patched files is a link to the real one."""
    files = {Path(job.folder, name).relative_to("/"): content for name, content in job.patched.items()}
    draft, root = Path(tempfile.mkdtemp(dir=scratch)), scratch / "root"
    folders = {folder for file in files for folder in file.parents}
    for folder in sorted(folders):
        (draft / folder).mkdir(exist_ok=True)
        entries = ("/" / folder).iterdir() if os.access("/" / folder, os.R_OK) else ()
        for entry in {folder / each.name for each in entries} - folders - files.keys():
            (draft / entry).symlink_to("/" / entry)
    for file, content in files.items():
        (draft / file).write_bytes(content)
        if ("/" / file).exists():
            shutil.copymode("/" / file, draft / file)
    with contextlib.suppress(OSError):  # ranks share that of the first
        draft.rename(root)
    moved = {str("/" / file): str(root / file) for file in files}
    command = tuple(moved.get(word, word) for word in job.command)
    return replace(job, folder=f"{root}{job.folder}", command=command, patched={})
