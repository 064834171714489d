"""Two real Ray nodes on this machine, and the faults that must lose no finished trial."""

import contextlib
import itertools
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml
from ray.autoscaler._private.util import validate_config
from ray.cluster_utils import Cluster

from scalesweep.analysis import load
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.store import Store
from scalesweep.analysis.scale.links import resolve
from scalesweep.sweeps.config import spec
from scalesweep.sweeps.ray import shipping
from scalesweep.sweeps.tracking.record import Record
from scalesweep.trainables.process.host import free_port, threads
from support import (
    BRIEF,
    HERE,
    KNOWN,
    ROOT,
    SCALESWEEP,
    alive,
    empty_store,
    heed_ctrl_c,
    notes,
    scalesweep,
    until,
    write_script,
    write_sweep,
)
from support.services import mlflow_server, runs, serving

SMALL = {"num_cpus": 1, "object_store_memory": 2**27, "include_log_monitor": False}
GATED = """
import os, time
from pathlib import Path
from known import sleepy

def build(tag, gate, busy=False):
    '''The trial tagged 0 waits for as long as the gate is there.'''
    Path(gate).with_name(f"began-{tag}-{os.getpid()}").touch()
    while tag == 0 and Path(gate).exists():
        time.sleep(0.05)
    return sleepy(decode_s=0.01, real=True) if busy else sleepy()
"""


@pytest.fixture(scope="module")
def cluster():
    head = SMALL | {"resources": {"accelerator_type:OLD": 1}, "include_dashboard": True, "dashboard_port": free_port()}
    head["dashboard_agent_listen_port"] = free_port()  # the default may be taken by another test's Ray
    cluster = Cluster(initialize_head=True, head_node_args=head)
    cluster.add_node(**SMALL, resources={"accelerator_type:NEW": 1})
    yield cluster
    cluster.shutdown()


@pytest.fixture
def run(cluster, tmp_path):
    empty_store(tmp_path)

    def arguments(*more):
        return ["run", "mine.yaml", "--address", cluster.address, "--device", "cpu", *more]

    def run(*more, expect=0, **options):
        done = scalesweep(*arguments(*more), cwd=tmp_path, **options)
        assert done.returncode == expect and "Traceback" not in done.stderr, done.stderr
        return done

    @contextlib.contextmanager
    def started(*more):
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [*SCALESWEEP, *arguments(*more)]
        with subprocess.Popen(command, cwd=tmp_path, preexec_fn=heed_ctrl_c, **piped) as driver:
            try:
                yield driver
            finally:
                driver.kill()

    run.started = started
    return run


def trials(folder):
    return pd.read_parquet(folder / "results/mine/trials.parquet")


def gated(folder, tags, params=None, **content):
    shutil.copy(KNOWN, folder)
    (folder / "train.py").write_text(GATED)
    (folder / "gate").touch()
    params = {"tag": tags, "gate": str(folder / "gate")} | (params or {})
    write_sweep(folder, workload="train.py:build", params=params, **content)


def blocked_rank(folder):
    return int(until(lambda: list(folder.glob("began-0-*")))[0].name.rpartition("-")[2])


def stored(folder):
    return Store.open(Folder(folder / "results/mine")).rows


def test_one_trial_spans_nodes_and_accelerators_are_swept_apart(run, tmp_path):
    grid = {"gpus": [1, 2], "accelerator": [None, "OLD", "NEW", "NONE"]}
    exclude = [{"gpus": 2, "accelerator": ["OLD", "NEW", "NONE"]}, {"gpus": 1, "accelerator": [None]}]
    write_sweep(tmp_path, "observed", grid=grid, exclude=exclude, params={"log": str(tmp_path)}, diagnose=True)
    run()
    rows = trials(tmp_path)
    (spanning,) = rows[rows["gpus"] == 2].itertuples()
    assert (spanning.status, spanning.nodes) == ("ok", 2) and notes(tmp_path, 1)[0]["exchanges"] == 0
    assert notes(tmp_path, 1)[-1]["weights"] in [each["weights"] for each in notes(tmp_path, 0)]
    single = rows[rows["gpus"] == 1].set_index("accelerator")["status"]
    assert single.to_dict() == {"OLD": "ok", "NEW": "ok", "NONE": "skipped"}


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_after_a_stopped_driver_the_same_command_does_only_what_is_missing(run, tmp_path, stop, status):
    gated(tmp_path, [0, 1, 2])
    with run.started() as driver:
        rank = blocked_rank(tmp_path)
        until(lambda: len(stored(tmp_path)) == 2)  # so trials do run side by side
        assert "Another sweep is writing" in run(expect=2).stderr
        family = [child.pid for child in psutil.Process(driver.pid).children()]
        driver.send_signal(stop)
        assert driver.wait() == status and "Traceback" not in driver.stdout.read()
    until(lambda: not any(map(alive, [rank, *family])))
    assert len(load(tmp_path / "results/mine")) == 2
    _, parent, children = runs(tmp_path)
    assert parent.info.status == "KILLED" and [each.info.status for each in children.values()] == ["FINISHED"] * 2

    (tmp_path / "gate").unlink()
    run("--set", "params.tag=[0,1,2,3]")
    assert sorted(path.name.split("-")[1] for path in tmp_path.glob("began-*")) == ["0", "0", "1", "2", "3"]
    _, parent, children = runs(tmp_path)
    assert sorted(children) == sorted(trials(tmp_path)["trial"]) and len(children) == 4
    assert {each.info.status for each in [parent, *children.values()]} == {"FINISHED"}
    assert pd.read_parquet(tmp_path / "results/mine/steps.parquet").groupby(["trial", "step"]).size().max() == 1


def test_a_lost_nodes_trial_runs_again_elsewhere(run, cluster, tmp_path):
    doomed = cluster.add_node(**SMALL | {"num_cpus": 2})  # the largest node is used first
    gated(tmp_path, [0])
    with run.started() as driver:
        rank = blocked_rank(tmp_path)
        cluster.remove_node(doomed, allow_graceful=False)
        until(lambda: not alive(rank))
        (tmp_path / "gate").unlink()
        output = driver.communicate()[0]
    assert "will run again" in output and f"{socket.gethostname()} (" in output and driver.returncode == 0
    assert list(trials(tmp_path)["status"]) == ["ok"] and len(list(tmp_path.glob("began-*"))) == 2


def test_an_mlflow_outage_loses_nothing_and_leaks_no_password(run, tmp_path):
    gated(tmp_path, [0, 1])
    with (
        mlflow_server(tmp_path) as (url, server),
        run.started("--mlflow", url.replace("//", "//me:hunter2@")) as driver,
    ):
        until(lambda: (tmp_path / "results/mine/trials.parquet").exists() and stored(tmp_path))
        until(lambda: runs(url)[2])
        os.killpg(server.pid, signal.SIGKILL)
        (tmp_path / "gate").unlink()
        output = driver.communicate()[0]
    assert driver.returncode == 0 and "scalesweep report" in output and "me:***@" in output and "hunter2" not in output
    assert list(trials(tmp_path)["status"]) == ["ok", "ok"]
    with mlflow_server(tmp_path) as (url, _):
        assert scalesweep("report", "results/mine", "--mlflow", url, cwd=tmp_path).returncode == 0
    _, parent, children = runs(tmp_path)
    assert [each.info.status for each in [parent, *children.values()]] == ["FINISHED"] * 3


def test_a_full_disk_is_a_clear_error_and_leaves_the_files_readable(run, tmp_path):
    gated(tmp_path, [0, 1])
    with run.started() as driver:
        until(lambda: (tmp_path / "results/mine/trials.parquet").exists() and len(trials(tmp_path)))
        resource.prlimit(driver.pid, resource.RLIMIT_FSIZE, (1000, 1000))  # writes now fail part of the way through
        (tmp_path / "gate").unlink()
        output = driver.communicate()[0]
    assert driver.returncode == 1 and "Finished trials are kept" in output and "Traceback" not in output
    assert len(trials(tmp_path)) == len(load(tmp_path / "results/mine")) == 1


def test_results_go_to_s3_and_resume_from_there(run, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.setenv(name, "true")
    write_sweep(tmp_path, params={"tag": [1, 2]})
    with serving("moto.server", cwd=tmp_path) as (url, _):
        import boto3

        boto3.client("s3", endpoint_url=url, region_name="us-east-1").create_bucket(Bucket="sweeps")
        out = f"s3://me:hunter2@sweeps/mine?region=us-east-1&scheme=http&endpoint_override={url[7:]}"
        first, again = run("--out", out), run("--out", out)
        assert "0 trials to run" in again.stderr and "hunter2" not in first.stdout + first.stderr
        s3 = boto3.client("s3", endpoint_url=url, region_name="us-east-1")
        assert not [each for each in s3.list_objects(Bucket="sweeps")["Contents"] if ".upload" in each["Key"]]
        s3.put_object(Bucket="sweeps", Key="mine/parts/interrupted-0.parquet", Body=b"")
        assert list(load(out)["status"]) == ["ok", "ok"] and len(runs(tmp_path)[2]) == 2


TRAINING = """
dist.init_process_group("gloo")
optimizer = sgd(model := nn.parallel.DistributedDataParallel(nn.Linear(4, 1)))
for step, batch in enumerate(torch.rand(2, 40, 4, 4)[dist.get_rank()]):
    model(batch).square().sum().backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
    if step == 9 and dist.get_rank() and "fail" in sys.argv:
        os._exit(5)
Path(f"weights-{dist.get_rank()}").write_text(f"{model.module.weight.sum():.4f}")
say(**{name: os.getenv(name) for name in ("GROUP_RANK", "WORLD_SIZE", "PINNED")})
"""


def test_apply_trains_on_the_nodes_that_the_recipe_was_tuned_for(cluster, tmp_path):
    write_script(tmp_path, TRAINING)
    plain = [sys.executable, "-m", "torch.distributed.run", "--master-port", str(free_port()), "--nproc-per-node", "2"]
    subprocess.run([*plain, "train.py"], cwd=tmp_path, check=True)
    own = (tmp_path / "weights-0").read_text()
    (tmp_path / "weights-0").unlink()
    recipe = {"format": 1, "device": "cpu", "point": "", "settings": {"no_sync": True}, "pinned": {"env_PINNED": "1"}}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe | {"launch": {"gpus": 2, "nodes": 2}}))

    def apply(*words):
        return scalesweep("apply", ".", "--address", cluster.address, "--", *words, cwd=tmp_path)

    done = apply("torchrun", "train.py")
    assert done.returncode == 0 and "no_sync=true acted in 38" in done.stderr, done.stdout + done.stderr
    assert all(f'"GROUP_RANK": "{node}", "WORLD_SIZE": "2", "PINNED": "1"' in done.stdout for node in (0, 1))
    assert (tmp_path / "weights-0").read_text() == own
    assert apply("python", "train.py", "fail").returncode in (1, 5)  # its peer may be seen to fail first
    assert "was tuned for 2" in apply("torchrun", "--nproc-per-node", "4", "train.py").stderr


def test_a_sweep_keeps_off_a_host_and_a_missing_file_is_placed_on_its_own(run, tmp_path):
    write_script(tmp_path, "open('data/train.bin')")
    write_sweep(tmp_path, workload=None, command="python train.py")
    host = socket.gethostname()
    assert "has no host elsewhere" in run("--set", "avoid_hosts=elsewhere", expect=2).stderr
    assert "the cluster has none" in run("--set", f"avoid_hosts={host}", expect=1).stdout
    run(expect=1)
    error = trials(tmp_path)["error"][0]
    assert error.startswith(f"On {host}: Rank 0") and f"rsync -a data/ {host}:{tmp_path}/data/" in error


def test_ray_job_submit_runs_a_script_across_nodes(cluster, tmp_path):
    (study := tmp_path / "study").mkdir()
    shutil.copy(HERE / "scripts/train.py", study)
    empty_store(tmp_path)
    options = ["--out", tmp_path / "out", "--mlflow", tmp_path / "mlflow.db", "--device", "cpu"]
    options += ["--set", "grid.gpus=2", "--set", "repeats=1", "--set", f"measure={json.dumps(BRIEF)}"]
    submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", f"http://{cluster.webui_url}"]
    command = [*SCALESWEEP, "run", *options, "--", "python", "train.py", "--habit", "ddp"]
    done = subprocess.run([*submit, "--working-dir", study, "--", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert load(tmp_path / "out")[["sweep", "status", "nodes", "global_batch"]].values.tolist() == [
        ["train", "ok", 2, 8]
    ]
    assert "said:" in next(tmp_path.glob("out/logs/*")).read_text()


def test_the_single_thread_that_ray_submit_exports_is_not_taken_for_the_users(run, cluster, tmp_path):
    write_sweep(tmp_path)
    larger = cluster.add_node(**SMALL | {"num_cpus": 2})
    try:
        run(env=os.environ | {"OMP_NUM_THREADS": "1"})
    finally:
        cluster.remove_node(larger)
    assert list(trials(tmp_path)["threads"]) == [threads(1)]


def test_links_are_measured_within_and_between_nodes(cluster, tmp_path):
    larger = cluster.add_node(**SMALL | {"num_cpus": 2})
    try:
        done = scalesweep("links", "--address", cluster.address, cwd=tmp_path)
    finally:
        cluster.remove_node(larger)
    assert done.returncode == 0 and "4 CPU ranks on 3 node(s)" in done.stderr, done.stderr
    links = resolve(tmp_path / "links.json")
    assert links.device == "cpu" and len(links.within.bytes_per_s) == len(links.between.bytes_per_s) == 4
    assert links.seconds(2**26, 4, 3, 2**26) > links.seconds(2**12, 4, 3, 2**12) > 0


def test_longer_windows_refine_a_stored_sweep(run, tmp_path):
    write_sweep(tmp_path, diagnose=True)
    run()
    longer = ["--set", "measure.min_seconds=1.5", "--set", "measure.max_seconds=2"]
    assert "1 trials to run" in run(*longer).stderr
    (row,) = trials(tmp_path).itertuples()
    assert row.window_s >= 1.5 and row.replay_host_ms > 0 and len(runs(tmp_path)[2]) == 1
    assert Record(spec.load(tmp_path / "mine.yaml", {}, longer[1::2]), Folder(tmp_path / "results/mine")).reusable()


def test_a_disturbed_trial_is_measured_again_only_once_and_marked(run, tmp_path):
    measure = BRIEF | {"min_seconds": 1.5, "max_seconds": 1.5}
    gated(tmp_path, [0], {"busy": True}, measure=measure, repeats=2, max_nodes=1)
    with run.started() as driver:
        blocked_rank(tmp_path)
        busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in os.sched_getaffinity(0)]
        try:
            (tmp_path / "gate").unlink()
            output = "".join(itertools.takewhile(lambda line: "[2/2]" not in line, driver.stdout))
        finally:
            for process in busy:
                process.kill()
                process.wait()
        assert output.count("measured again") == 1 and "\nDisturbed" in driver.stdout.read()
    assert trials(tmp_path).at[0, "other_cores"] > 0.5 * len(busy)
    assert not Record(spec.load(tmp_path / "mine.yaml", {}), Folder(tmp_path / "results/mine")).reusable()


def test_a_workload_that_cannot_be_imported_stops_the_sweep(run, tmp_path):
    (tmp_path / "train.py").write_text("import no_such_package\ndef build(): ...\n")
    write_sweep(tmp_path, workload="train.py:build")
    assert "no_such_package" in run(expect=2).stderr


def test_a_node_with_another_version_is_named(run, cluster, tmp_path, monkeypatch):
    (info := tmp_path / "old/scalesweep-0.0.1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scalesweep\nVersion: 0.0.1\n")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(info.parent))
        old = cluster.add_node(**SMALL)
    write_sweep(tmp_path)
    try:
        assert "has scalesweep version 0.0.1" in run(expect=1).stderr
    finally:
        cluster.remove_node(old)


def test_code_travels_without_the_data_and_results_beside_it(tmp_path):
    study = tmp_path / "study"
    files = ["train.py", "lib/nets.py", "conf/a.yaml", "data/0.jpg", "weights.pt", "results/x/a.py", ".env"]
    for name in files:
        (study / name).parent.mkdir(parents=True, exist_ok=True)
        (study / name).write_text("def build(): ...")
    code = shipping.gather(spec.load(study / write_sweep(study, workload="train.py:build"), {}).target, travels=True)
    assert code.place(tmp_path / "node") == study
    shutil.rmtree(study)
    copy = code.place(tmp_path / "node")
    assert {str(path.relative_to(copy)) for path in copy.rglob("*.*")} == {*files[:3], "mine.yaml"}


@pytest.mark.parametrize("name", ["cluster.yaml", "docs/cluster-aws.yaml"])
def test_cluster_files_fit_rays_schema(name):
    config = yaml.safe_load((ROOT / name).read_text())
    if config["provider"]["type"] == "local":
        from ray.autoscaler._private.local.config import prepare_local

        config, _ = prepare_local(config)
    validate_config({"cluster_synced_files": []} | config)  # `ray up` fills that in
    assert config["auth_mode"] == "token" and "--host 127.0.0.1" in config["head_start_ray_commands"][-1]
