"""Turns a forked rank into the user's command."""

import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from scalesweep.trainables.hooks import trackers
from scalesweep.trainables.vocabulary.job import APPLY, RANKED, TERMINAL, Invalid, Job, RankSetup

_SITE = Path(__file__).with_name("site")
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


def _survive_launchers(folder: Path) -> None:
    """Many a shell script begins with `export PYTHONPATH=$PWD`. Both of these put our entry back before Python starts.

    Bash does so before each command. For other shells, and `PYTHONPATH=. python`, the usual programs have stand-ins.
    """
    site = shlex.quote(str(_SITE))
    mend = f"case :${{PYTHONPATH-}}: in *:{site}:*) ;; *) export PYTHONPATH={site}${{PYTHONPATH:+:$PYTHONPATH}};; esac"
    folder.mkdir()
    # Each runs the next program of its name on the PATH.
    find = 'IFS=:; for place in $PATH; do [ -e "$place/.scalesweep" ] || [ ! -x "$place/${0##*/}" ] || break; done'
    (folder / ".scalesweep").touch()
    for name in filter(shutil.which, ("python", "python3", "torchrun", "accelerate", "deepspeed")):
        (folder / name).write_text(f'#!/bin/sh\n{mend}\n{find}\nexec "$place/${{0##*/}}" "$@"\n')
        (folder / name).chmod(0o755)
    theirs = f". {shlex.quote(os.environ['BASH_ENV'])}\n" if os.environ.get("BASH_ENV") else ""
    (folder / "bash.env").write_text(f"{theirs}set -T; trap {shlex.quote(mend)} DEBUG\n")
    os.environ.update(BASH_ENV=str(folder / "bash.env"), PATH=os.pathsep.join([str(folder), os.environ["PATH"]]))


def execute(setup: RankSetup) -> NoReturn:
    python = _python()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    os.environ["PATH"] = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    if not Path(setup.job.command[0]).name.startswith("python"):
        _survive_launchers(Path(setup.mailbox, f"launchers-{setup.rank}"))
    if setup.job.kind != APPLY:
        os.environ.pop("PYTHONUNBUFFERED", None)  # a progress bar would make a system call of each character
    if not setup.job.side_effects:
        trackers.redirect(os.environ, setup.mailbox)
    os.environ.update(setup.exported())
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    program, *arguments = setup.job.command
    if program.endswith(".ipynb"):
        program, arguments = "python", ["-m", "scalesweep.trainables.process.notebook", program, *arguments]
    program = str(python) if program in ("python", "python3") else program
    try:
        os.execvp(program, [program, *arguments])
    except OSError as error:
        raise Invalid(f"'{program}' cannot be run on {os.uname().nodename}: {error.strerror}. Fix `command`.") from None
