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

from scalesweep.trainables.job import SPAWNS, TERMINAL, WRAPPED, Brief, Seat
from scalesweep.trainables.live import reporting
from scalesweep.trainables.process import command, host, rank
from scalesweep.trainables.process.foreground import PR_SET_PDEATHSIG, prctl
from scalesweep.trainables.process.output import Output
from scalesweep.trainables.process.shield import Shield


def launch(first: Brief, shield: Shield | None) -> tuple[dict[int, int], dict[int, Output]]:
    """Returns the rank of each process id, and the output of each rank."""
    job, seat = first.job, first.seat
    local_ranks = 1 if job.starts_alone else job.settings["gpus"] // seat.nodes
    started, outputs = {}, {}
    for local_rank in range(local_ranks):
        brief = replace(first, rank=seat.node * local_ranks + local_rank)
        outputs[brief.rank] = Output(Path(brief.mailbox, f"{brief.rank}.log"), TERMINAL in job.modes)
        if pid := os.fork():
            started[pid] = brief.rank
            continue
        try:
            if shield:
                shield.enter()
            _settle(brief.mailbox, outputs[brief.rank])
            _set_variables(brief, local_rank, local_ranks)
            os.chdir(job.folder)
            if job.command:
                command.execute(brief)
            if job.variables:  # torch has read many of them already
                brief.export()
                os.execv(sys.executable, [sys.executable, "-P", "-m", rank.__name__])
            rank.main(brief)
        except BaseException as error:
            traceback.print_exc()
            reporting.send(reporting.failure(brief.rank, error), brief.mailbox)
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


def _set_variables(brief: Brief, local_rank: int, local_ranks: int) -> None:
    job, seat = brief.job, brief.seat
    sharing = job.settings["gpus"] // seat.nodes if SPAWNS in job.modes else local_ranks
    os.environ.setdefault("OMP_NUM_THREADS", str(host.threads(sharing)))
    if threads := job.asked("threads"):
        os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    if interface := host.interface(seat.address):
        # Left alone, gloo advertises whatever the host name resolves to, which is often a loopback address.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, interface)
    cards = seat.cards[local_rank : local_rank + 1] if WRAPPED in job.modes else seat.cards  # so "cuda" is its own
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join(dict.fromkeys(cards)), SCALESWEEP_LOCAL_RANKS=str(local_ranks))
    if len(set(seat.cards)) < len(seat.cards):  # NCCL lets ranks share a card only if they seem to be on other hosts
        os.environ.update(NCCL_HOSTID=f"rank-{brief.rank}", NCCL_IB_DISABLE="1")
    if job.gets_rank_variables:
        os.environ.update(_torchrun_variables(seat, local_rank, local_ranks))
    for name, value in job.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _torchrun_variables(seat: Seat, local_rank: int, local_ranks: int) -> dict[str, str]:
    number, ranks = seat.node * local_ranks + local_rank, seat.nodes * local_ranks
    variables = {
        "RANK": number,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_ranks,
        "GROUP_RANK": seat.node,
        "GROUP_WORLD_SIZE": seat.nodes,
        "ROLE_RANK": number,
        "ROLE_WORLD_SIZE": ranks,
        "MASTER_ADDR": seat.master,
        "MASTER_PORT": seat.port,
        "TORCHELASTIC_RUN_ID": "scalesweep",
    }
    return {name: str(value) for name, value in variables.items()}
