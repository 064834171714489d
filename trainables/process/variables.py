"""The environment of a rank. A trial and the real training on a cluster get the same."""

import os
import re

from scalesweep.trainables.process import bytecode, host
from scalesweep.trainables.vocabulary.job import SPAWNS, WRAPPED, NodeShare, RankSetup

# Slurm and MPI describe the task that started Ray. A script that saw it would take it for its own rank.
_OF_RAYS_TASK = re.compile(
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NTASKS\w*|TASKS?_\w+|STEP\w*|SRUN_\w+)|PMIX?_\w+|OMPI_COMM_\w+"
)


def of_node(threads: str | None) -> dict[str, str]:
    """`threads` is the user's own OMP_NUM_THREADS. This process's may have been set by Ray."""
    variables = {name: value for name, value in os.environ.items() if not _OF_RAYS_TASK.fullmatch(name)}
    variables.pop("OMP_NUM_THREADS", None)
    variables |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "PYTHONUNBUFFERED": "1"}  # cards in NVML's order
    variables |= {"OMP_NUM_THREADS": threads} if threads else {}
    bytecode.keep(variables)
    return variables


def set_for_rank(setup: RankSetup, local_rank: int) -> None:
    job, node_share, local_ranks = setup.job, setup.node_share, setup.job.local_ranks(setup.node_share.nodes)
    sharing = job.settings["gpus"] // node_share.nodes if SPAWNS in job.modes else local_ranks
    os.environ.setdefault("OMP_NUM_THREADS", str(host.threads(sharing)))
    if threads := job.asked("threads"):
        os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    if interface := host.interface(node_share.address):
        # Left alone, gloo advertises whatever the host name resolves to, which is often a loopback address.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, interface)
    shared = node_share.cards
    cards = shared[local_rank : local_rank + 1] if WRAPPED in job.modes else shared  # so "cuda" is its own
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join(dict.fromkeys(cards)), SCALESWEEP_LOCAL_RANKS=str(local_ranks))
    if len(set(shared)) < len(shared):  # NCCL lets ranks share a card only if they seem to be on other hosts
        os.environ.update(NCCL_HOSTID=f"rank-{setup.rank}", NCCL_IB_DISABLE="1")
    if job.gets_rank_variables:
        os.environ.update(_torchrun_variables(node_share, local_rank, local_ranks))
    for name, value in job.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _torchrun_variables(node_share: NodeShare, local_rank: int, local_ranks: int) -> dict[str, str]:
    number, ranks = node_share.node * local_ranks + local_rank, node_share.nodes * local_ranks
    variables = {
        "RANK": number,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_ranks,
        "GROUP_RANK": node_share.node,
        "GROUP_WORLD_SIZE": node_share.nodes,
        "ROLE_RANK": number,
        "ROLE_WORLD_SIZE": ranks,
        "MASTER_ADDR": node_share.master,
        "MASTER_PORT": node_share.port,
        "TORCHELASTIC_RUN_ID": "scalesweep",
    }
    return {name: str(value) for name, value in variables.items()}
