"""The batch script that `init` writes, on a real Slurm of one node."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from scalesweep.analysis import load
from support import empty_store, scalesweep, write_sweep

SETTINGS = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
NodeName={name} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm resolves no address on a machine that has only 127.0.0.1, so loopback gets a second one.
NETWORK = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
fcntl.ioctl(socket.socket(), 0x8916, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2")))
"""
CLUSTER = """
set -e
python -c "$0"
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &
until sinfo | grep -q idle; do sleep 1; done
sbatch --wait --output=job.log sweep.sbatch run mine.yaml --device cpu
while grep -qs raylet /proc/*/comm; do sleep 1; done
"""


@pytest.mark.skipif(os.geteuid() or not shutil.which("slurmctld"), reason="needs root, and Slurm on the PATH")
def test_sbatch_starts_ray_runs_the_sweep_and_ends_ray(tmp_path):
    scalesweep("init", cwd=tmp_path)
    script, settings = tmp_path / "sweep.sbatch", tmp_path / "slurm.conf"
    script.write_text(script.read_text().replace("#SBATCH --gpus-per-node=1\n", ""))  # this node has none
    settings.write_text(SETTINGS.format(name=socket.gethostname().partition(".")[0], folder=tmp_path))
    write_sweep(tmp_path, grid={"gpus": [1, 2]}), empty_store(tmp_path)
    variables = {"SLURM_CONF": str(settings), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # This Slurm asks for no password, so it gets a network of its own, and all its processes end with it.
    apart = ["timeout", "-s", "KILL", "240", "unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    done = subprocess.run([*apart, "bash", "-c", CLUSTER, NETWORK], cwd=tmp_path, env=os.environ | variables)
    assert done.returncode == 0, "".join(path.read_text()[-3000:] for path in tmp_path.glob("*.log"))
    assert list(load(tmp_path / "results/mine")["status"]) == ["ok", "ok"]
