"""The committed cluster.yaml under real `ray up` and `ray submit`. Run as root: pytest -m ssh

It leaves out the download of the dependencies, GPUs, and a real network.
"""

import json
import re
import shlex
import shutil
import subprocess

import pandas as pd
import psutil
import pytest

from scalesweep.analysis import load
from scalesweep.sweeps.config.freedom import LEVERS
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


SCRIPT = """
import os, socket, time, torch, torch.distributed as dist
from data.pieces import WIDTH

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, 1024))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
torch.manual_seed(dist.get_rank())
for step in range(int(os.getenv("STEPS", 10**9))):
    model(torch.rand(4, WIDTH)).mean().backward()
    if step % 8 == 7:
        optimizer.step()
        optimizer.zero_grad()
print(f"rank {dist.get_rank()} on {socket.gethostname()} ends at {model.module.weight.sum():.2f}")
if not dist.get_rank():
    torch.save(model.module.state_dict(), "last.pt")
"""
FLAKY = """
import os, time
def gated(tag):
    if os.path.exists(broken := os.path.expanduser("~/broken")):
        os.remove(broken)
        raise RuntimeError("the disk was full")
    while os.path.exists(os.path.expanduser("~/gate")):
        time.sleep(0.1)
    return build()
"""


@pytest.fixture
def laptop(machines, tmp_path):
    """With a study of its own on a running head and worker."""
    laptop = machines["laptop"]
    laptop.run("scalesweep init")
    prepare(laptop.study, tmp_path / "key", ADDRESSES["worker"])
    laptop.run("ray up -y cluster.yaml")
    return laptop


def test_a_sweep_outlives_the_laptop_and_a_second_download_replaces_the_first(laptop, machines, tmp_path):
    head, submit = machines["head"], "ray submit cluster.yaml submit.py --"
    download, results = "ray rsync-down cluster.yaml '~/scalesweep/results/' results/", laptop.study / "results/mine"
    (laptop.study / "train.py").write_text(WORKLOAD + FLAKY)
    write_sweep(laptop.study, workload="train.py:gated", params={"tag": [0, 1]})
    head.run("touch ~/broken ~/gate")
    laptop.run("ray rsync-up cluster.yaml")
    sweep = f"{submit} run mine.yaml --device cpu --out mine --set avoid_hosts={ADDRESSES['worker']} --set max_nodes=1"
    with subprocess.Popen(laptop.command(sweep), stdin=subprocess.DEVNULL) as submitted:
        until(lambda: list(head.disk.glob("scalesweep/results/mine/logs/*")), 300)
        # The laptop closes, and when it opens again it has lost Ray's temporary folder.
        for process in psutil.Process(submitted.pid).children(recursive=True):
            process.kill()
        for process in laptop.init.children(recursive=True):  # ssh's shared connection
            if process.name() == "ssh":
                process.kill()
        laptop.run("rm -r /tmp/ray/*")
    assert laptop.run(download, check=False).returncode
    ssh = f"ssh -o StrictHostKeyChecking=no -i {tmp_path}/key"
    laptop.run(f"rsync -e '{ssh}' head:/tmp/ray/cluster-scalesweep.state /tmp/ray/")
    laptop.run(download)
    assert list(results.glob("parts/*"))

    head.run("rm ~/gate")
    assert "Fastest" in laptop.run(f"{submit} watch", check=False).stdout
    laptop.run(sweep)
    laptop.run(download)
    assert load(results)[["status", "host"]].values.tolist() == [["ok", "head"]] * 2
    assert "Fastest" in laptop.run(f"{submit} report results/mine").stdout

    (laptop.study / "train.py").write_text(WORKLOAD + FLAKY + "EDITED = True")
    laptop.run("ray rsync-up cluster.yaml")
    assert "code or command has changed" in laptop.run(sweep, check=False).stdout


def test_what_was_tuned_on_two_machines_is_applied_on_them(laptop, machines):
    submit = "ray submit cluster.yaml submit.py --"
    (laptop.study / "data").mkdir()
    (laptop.study / "data/pieces.py").write_text("WIDTH = 2048")
    (laptop.study / "train.py").write_text(SCRIPT)
    others = sorted(set(LEVERS) - {"no_sync"})
    write_sweep(laptop.study, workload=None, command="python train.py", grid={"gpus": 2, "nodes": 2}, forbid=others)
    laptop.run("ray rsync-up cluster.yaml")
    assert "no_sync=true" in laptop.run(f"{submit} tune mine.yaml --device cpu --budget 9m").stdout
    applied = laptop.run(f"{submit} apply results/mine -- env STEPS=80 python train.py").stdout
    ends = dict(re.findall(r"(rank \d on \w+) ends at (\S+)", applied))
    assert ends.keys() == {"rank 0 on head", "rank 1 on worker"} and len(set(ends.values())) == 1
    assert "no_sync=true acted in 18" in applied and list(machines["head"].disk.glob("scalesweep/studies/*/last.pt"))
