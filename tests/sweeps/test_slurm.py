"""The batch script that `init` writes, on a real Slurm of one node."""

import getpass
import os
import shutil
import socket
import subprocess

import psutil
import pytest

from scalesweep.analysis import load
from scalesweep.trainables.process.host import free_port
from support import alive, scalesweep, until, write_sweep

SETTINGS = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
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


@pytest.fixture
def slurm(tmp_path_factory):
    if not shutil.which("slurmctld"):
        pytest.skip("needs Slurm's slurmctld, slurmd and sbatch on the PATH")
    folder, name = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    text = SETTINGS.format(name=name, ports=[free_port(), free_port()], user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(text)
    variables = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    daemons = [subprocess.Popen([program, "-D"], env=variables) for program in ("slurmctld", "slurmd")]
    try:
        until(lambda: b"idle" in subprocess.run(["sinfo"], env=variables, capture_output=True).stdout, 60)
        yield variables
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


def test_sbatch_starts_ray_runs_the_sweep_and_leaves_nothing(slurm, tmp_path):
    scalesweep("init", cwd=tmp_path)
    script = tmp_path / "sweep.sbatch"
    script.write_text(script.read_text().replace("#SBATCH --gpus-per-node=1\n", ""))  # this node has none
    sweep = write_sweep(tmp_path, grid={"gpus": [1, 2]})
    command = ["sbatch", "--wait", "--output=job.log", script, "run", sweep, "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, env=slurm, timeout=400)
    assert done.returncode == 0, "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert list(load(tmp_path / "results/mine")["status"]) == ["ok", "ok"]
    mine = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("SLURM_CONF")]
    ray = [each.pid for each in mine if each.info["environ"].get("SLURM_SUBMIT_DIR") == str(tmp_path)]
    until(lambda: not any(map(alive, ray)), 60)
