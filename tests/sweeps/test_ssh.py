"""The committed cluster.yaml under real `ray up` and `ray submit`. Run as root: pytest -m ssh

It leaves out the download of the dependencies, GPUs, and a real network.
"""

import json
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


@pytest.fixture
def machines(tmp_path):
    with network(tmp_path) as machines:
        yield machines


def prepare(study, key, workers):
    """Edits the addresses and the login, and adds a sweep of the user's own."""
    text = (study / "cluster.yaml").read_text()
    edits = {"192.0.2.10": ADDRESSES["head"], "192.0.2.11": workers, "ubuntu": "root", "~/.ssh/id_ed25519": str(key)}
    for old, new in edits.items():
        text = text.replace(old, new)
    (study / "cluster.yaml").write_text(text)
    (study / "train.py").write_text(WORKLOAD)
    write_sweep(study, workload="train.py:build")


def submit(laptop, script, nodes):
    """The trials that came home."""
    options = f"""--device cpu --set grid.gpus={nodes} --set "'grid.nodes=[{nodes}]'" """
    laptop.run(f"ray submit cluster.yaml {script} -- mine.yaml {options}")
    laptop.run("ray rsync-down cluster.yaml '~/scalesweep/results/' results/")
    return pd.read_parquet(laptop.study / "results/mine/trials.parquet")


def test_a_new_study_folder_runs_on_a_head_alone_that_lets_no_stranger_in(machines, tmp_path):
    laptop, head = machines["laptop"], machines["head"]
    laptop.run("scalesweep init")
    prepare(laptop.study, tmp_path / "key", "")
    laptop.run("ray up -y cluster.yaml")
    assert submit(laptop, "submit.py", 1)[["status", "host"]].values.tolist() == [["ok", "head"]]

    for port in (5000, 8265):  # MLflow and Ray's dashboard
        head.run(f"</dev/tcp/localhost/{port}")
        assert "refused" in laptop.run(f"</dev/tcp/head/{port}", check=False).stderr
    status = f"RAY_AUTH_MODE=token ray status --address {ADDRESSES['head']}:6379"
    laptop.run(status)
    assert "Unauthenticated" in laptop.run(f"RAY_AUTH_TOKEN=wrong {status}", check=False).stderr


def test_a_checkout_runs_across_a_head_and_a_worker_and_again_after_an_edit(machines, tmp_path):
    laptop = machines["laptop"]
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (laptop.study / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, laptop.study / name, follow_symlinks=False)
    prepare(laptop.study, tmp_path / "key", ADDRESSES["worker"])
    for repeats, option in enumerate(["", "--no-restart", ""], 1):
        write_sweep(laptop.study, workload="train.py:build", repeats=repeats)
        laptop.run(f"ray up -y {option} cluster.yaml")
        trials = submit(laptop, "sweeps/submit.py", 2)
        assert trials[["status", "strategy", "nodes"]].values.tolist() == [["ok", "ddp", 2]] * repeats
    assert all(set(hosts.split(",")) == {"head", "worker"} for hosts in trials["host"])

    with subprocess.Popen(laptop.command("ray attach cluster.yaml -p 5000"), stdin=subprocess.PIPE) as forwarding:
        until(lambda: not laptop.run("</dev/tcp/localhost/5000", check=False).returncode)
        runs = json.loads(laptop.run(f"python -c {shlex.quote(LIST_RUNS)}").stdout)
        forwarding.communicate(b"exit\n")
    assert set(trials["mlflow_run_id"]) < runs.keys() and list(runs.values()) == ["FINISHED"] * 4
