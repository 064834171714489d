"""Starts one node's ranks of a trial, each a fresh fork of the warm parent."""

import contextlib
import faulthandler
import multiprocessing.util
import os
import signal
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

from scalesweep.trainables.live import reporting
from scalesweep.trainables.process import command, mirror, rank, variables
from scalesweep.trainables.process.foreground import PR_SET_PDEATHSIG, prctl
from scalesweep.trainables.process.output import Output
from scalesweep.trainables.process.shield import Shield
from scalesweep.trainables.vocabulary.job import TERMINAL, RankSetup


def launch(first: RankSetup, shield: Shield | None, scratch: Path) -> tuple[dict[int, int], dict[int, Output]]:
    """Returns the rank of each process id, and the output of each rank."""
    job, node_share = first.job, first.node_share
    local_ranks = job.local_ranks(node_share.nodes)
    started, outputs = {}, {}
    for local_rank in range(local_ranks):
        setup = replace(first, rank=node_share.node * local_ranks + local_rank)
        outputs[setup.rank] = Output(Path(setup.mailbox, f"{setup.rank}.log"), TERMINAL in job.modes)
        if pid := os.fork():
            started[pid] = setup.rank
            continue
        try:
            if shield:
                shield.enter()
            _settle(setup.mailbox, outputs[setup.rank])
            variables.set_for_rank(setup, local_rank)
            if job.patched:
                setup = replace(setup, job=mirror.patched(job, scratch))
            os.chdir(setup.job.folder)
            if job.command:
                command.execute(setup)
            if job.variables:  # torch has read many of them already
                os.environ.update(setup.exported())
                os.execv(sys.executable, [sys.executable, "-P", "-m", rank.__name__])
            rank.main(setup)
        except BaseException as error:
            traceback.print_exc()
            reporting.send(reporting.failure(setup.rank, error), setup.mailbox)
            reporting.await_kill()
        finally:
            os._exit(1)
    return started, outputs


def _settle(mailbox: str, output: Output) -> None:
    """Gives the fork a life of its own: its log, its signals, and none of the parent's connections."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    os.close(int(sys.argv[1]))
    output.adopt()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block some, and children inherit that
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1)
    # Killed loader workers cannot remove their sockets, so have them made in the mailbox.
    with contextlib.suppress(OSError):
        usual, tempfile.tempdir = tempfile.tempdir, mailbox
        multiprocessing.util.get_temp_dir()
        tempfile.tempdir = usual
    multiprocessing.set_start_method("fork", force=True)
