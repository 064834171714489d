"""The committed cluster.yaml under real `ray up` and `ray submit`. Run as root: pytest -m ssh

It leaves out the download of the dependencies, GPUs, and a real network.
"""

import shlex
import shutil
import subprocess

import pandas as pd
import pytest

from support import ROOT, until, write_sweep
from support.machines import ADDRESSES, network

pytestmark = [pytest.mark.ssh, pytest.mark.timeout(1200)]

WORKLOAD = """
import torch
from scalesweep.trainables import Workload

def build():
    return Workload(torch.nn.Linear(8, 8), torch.ones(4096, 8), lambda model, batch: model(batch).mean())
"""
LIST_RUNS = """
import mlflow
mlflow.set_tracking_uri("http://localhost:5000")
print(mlflow.search_runs(experiment_names=["mine"]).set_index("run_id")["status"].to_json())
"""


def checkout(folder, key, workers):
    """A copy of the repository, with the addresses and the login edited and a sweep of the user's own."""
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    text = (folder / "cluster.yaml").read_text()
    edits = {"192.0.2.10": ADDRESSES["head"], "192.0.2.11": workers, "ubuntu": "root", "~/.ssh/id_ed25519": str(key)}
    for old, new in edits.items():
        text = text.replace(old, new)
    (folder / "cluster.yaml").write_text(text)
    (folder / "train.py").write_text(WORKLOAD)
    write_sweep(folder, workload="train.py:build")


@pytest.mark.parametrize(("workers", "nodes"), [("", 1), (ADDRESSES["worker"], 2)], ids=["head", "head and worker"])
def test_a_sweep_is_submitted_over_ssh_and_its_results_come_home(tmp_path, workers, nodes):
    with network(tmp_path) as machines:
        laptop, head = machines["laptop"], machines["head"]
        checkout(laptop.disk / "study", tmp_path / "key", workers)

        laptop.run("cd study; ray up -y cluster.yaml")
        options = f"""--device cpu --set grid.gpus=2 --set "'grid.nodes=[{nodes}]'" """
        laptop.run(f"cd study; ray submit cluster.yaml sweeps/submit.py -- mine.yaml {options}")
        laptop.run("cd study; ray rsync-down cluster.yaml '~/scalesweep/results/' results/")

        (trial,) = pd.read_parquet(laptop.disk / "study/results/mine/trials.parquet").itertuples()
        assert (trial.status, trial.strategy, trial.nodes) == ("ok", "ddp", nodes)
        assert set(trial.host.split(",")) == {"head", "worker" if workers else "head"}

        attach = laptop.command("cd study; ray attach cluster.yaml -p 5000")
        with subprocess.Popen(attach, stdin=subprocess.PIPE) as forwarding:
            until(lambda: not laptop.run("</dev/tcp/localhost/5000", check=False).returncode)
            runs = laptop.run(f"python -c {shlex.quote(LIST_RUNS)}").stdout
            forwarding.communicate(b"exit\n")
        assert f'"{trial.mlflow_run_id}":"FINISHED"' in runs and runs.count("FINISHED") == 2

        for port in (5000, 8265):  # MLflow and Ray's dashboard
            head.run(f"</dev/tcp/localhost/{port}")
            assert "refused" in laptop.run(f"</dev/tcp/head/{port}", check=False).stderr
        status = f"ray status --address {ADDRESSES['head']}:6379"
        laptop.run(f"RAY_AUTH_MODE=token {status}")
        assert laptop.run(f"RAY_AUTH_MODE=token RAY_AUTH_TOKEN=wrong {status}", check=False).returncode
