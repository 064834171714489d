"""Starts one node's ranks of a trial, each a fresh fork of the warm parent."""

import contextlib
import ctypes
import faulthandler
import multiprocessing.util
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from scalesweep.trainables import rank, runtime
from scalesweep.trainables.job import Job, Seat
from scalesweep.trainables.process import host
from scalesweep.trainables.script import start

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def launch(job: Job, seat: Seat, mailbox: str) -> dict[int, int]:
    """Returns the rank of each process id."""
    local_ranks = 1 if start.starts_alone(job) else job.settings["gpus"] // seat.nodes
    started = {}
    for local_rank in range(local_ranks):
        number = seat.node * local_ranks + local_rank
        if pid := os.fork():
            started[pid] = number
            continue
        try:
            _settle(mailbox, number)
            os.environ.update(_machine_variables(job, seat, number, local_ranks))
            os.chdir(job.folder)
            if not job.command or start.wants_rank_variables(job):
                os.environ.update(_torchrun_variables(seat, local_rank, local_ranks))
            if job.command:
                start.execute(job, number, mailbox)
            rank.run(job, seat, mailbox)
        except BaseException as error:
            report = runtime.failure(number, error)
            traceback.print_exc()
            runtime.send(report, mailbox)
            runtime.linger()
        finally:
            os._exit(1)
    return started


def _settle(mailbox: str, number: int) -> None:
    """Gives the fork a life of its own: its log, its signals, and none of the parent's connections."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    os.close(int(sys.argv[1]))
    log = os.open(Path(mailbox, f"{number}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1)
    # Killed loader workers cannot remove their sockets, so have them made in the mailbox.
    with contextlib.suppress(OSError):
        usual, tempfile.tempdir = tempfile.tempdir, mailbox
        multiprocessing.util.get_temp_dir()
        tempfile.tempdir = usual
    multiprocessing.set_start_method("fork", force=True)


def _machine_variables(job: Job, seat: Seat, number: int, local_ranks: int) -> dict[str, str]:
    sharing = job.settings["gpus"] // seat.nodes if job.mode == start.SPAWNS else local_ranks
    variables = {"OMP_NUM_THREADS": str(host.threads(sharing))}
    if interface := host.interface(seat.address):
        # Left alone, gloo advertises whatever the host name resolves to, which is often a loopback address.
        variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    variables = {name: value for name, value in variables.items() if name not in os.environ}
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(seat.cards))
    if len(set(seat.cards)) < len(seat.cards):  # NCCL lets ranks share a card only if they seem to be on other hosts
        variables |= {"NCCL_HOSTID": f"rank-{number}", "NCCL_IB_DISABLE": "1"}
    return variables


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
