"""Turns a forked rank into the user's command."""

import json
import os
import re
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from scalesweep.trainables.job import Invalid, Job, Measure

SPAWNS = "spawns"  # start one process, which starts its own ranks
ONE_PROCESS = "one_process"  # start one process, which drives all the cards through DataParallel
RANKED = "ranked"  # torchrun's variables, even on one GPU
_VARIABLE = "SCALESWEEP_TRIAL"


def starts_alone(job: Job) -> bool:
    return job.mode in (SPAWNS, ONE_PROCESS) or job.settings["strategy"] == "dp"


def wants_rank_variables(job: Job) -> bool:
    """On one GPU a script gets them only if it needs them, since many frameworks turn DDP on at the sight of them."""
    return job.mode == RANKED or (job.settings["gpus"] > 1 and not starts_alone(job))


def lacks_rank_variables(job: Job, output: str) -> bool:
    asks = re.search(r"RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|process group has not been initialized", output)
    return job.mode is None and job.settings["gpus"] == 1 and bool(asks)


def execute(job: Job, rank: int, mailbox: str) -> NoReturn:
    site = str(Path(__file__).with_name("site"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    os.environ[_VARIABLE] = json.dumps([asdict(job), rank, mailbox])
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    program, *arguments = job.command
    program = sys.executable if program in ("python", "python3") else program
    try:
        os.execvp(program, [program, *arguments])
    except OSError as error:
        raise Invalid(f"'{program}' cannot be run on {os.uname().nodename}: {error.strerror}. Fix `command`.") from None


def inherited() -> tuple[Job, int, str]:
    """The job, the rank that was started, and the mailbox, as seen from inside the script."""
    job, rank, mailbox = json.loads(os.environ[_VARIABLE])
    return Job(**job | {"measure": Measure(**job["measure"])}), rank, mailbox
