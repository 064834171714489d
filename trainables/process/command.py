"""Turns a forked rank into the user's command."""

import os
import re
import signal
import sys
from pathlib import Path
from typing import NoReturn

from scalesweep.trainables.attach import trackers
from scalesweep.trainables.job import APPLY, RANKED, TERMINAL, Brief, Invalid, Job

_SITE = Path(trackers.__file__).with_name("site")
_NEEDS = {  # what a script says when it lacks something
    TERMINAL: r"Inappropriate ioctl|[Nn]ot a (tty|terminal)|/dev/tty|TERM environment variable",
    RANKED: r"RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|process group has not been initialized",
}


def lacking(job: Job, output: str) -> str | None:
    """The mode in which a script that ended with this output might work."""
    untried = [mode for mode in _NEEDS if mode not in job.modes]
    if job.settings["gpus"] > 1 and RANKED in untried:
        untried.remove(RANKED)
    return next((mode for mode in untried if re.search(_NEEDS[mode], output)), None)


def _python() -> Path:
    """That of the active environment if it has torch, and else our own."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if active and Path(active) != Path(sys.prefix) and any(Path(active).glob("lib/python*/site-packages/torch")):
        return Path(active, "bin/python")
    return Path(sys.executable)


def execute(brief: Brief) -> NoReturn:
    python = _python()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    os.environ["PATH"] = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    if brief.job.kind != APPLY:
        os.environ.pop("PYTHONUNBUFFERED", None)  # a progress bar would make a system call of each character
    if not brief.job.side_effects:
        trackers.redirect(os.environ, brief.mailbox)
    brief.export()
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    program, *arguments = brief.job.command
    if program.endswith(".ipynb"):
        program, arguments = "python", ["-m", "scalesweep.trainables.attach.notebook", program, *arguments]
    program = str(python) if program in ("python", "python3") else program
    try:
        os.execvp(program, [program, *arguments])
    except OSError as error:
        raise Invalid(f"'{program}' cannot be run on {os.uname().nodename}: {error.strerror}. Fix `command`.") from None
