"""Whole sweeps of a script, through Ray, MLflow and Parquet."""

import json
import os
import socket
import subprocess

import mlflow
import pandas as pd
import psutil
import pytest

from scalesweep.analysis import effects, load, scaling
from scalesweep.sweeps import InputError, run
from support import BRIEF, SCALESWEEP, alive, empty_store, scalesweep, until, write_script

SWEEP = {
    "name": "mine",
    "command": "bash go.sh",
    "grid": {"gpus": [1, 2], "env": {"PAUSE": [0, 0.04]}},
    "exclude": {"gpus": 2, "env.PAUSE": 0.04},
    "repeats": 1,
    "measure": BRIEF,
}
FILES = {
    "go.sh": ". ./settings.env\npython train.py --config c.json $EXTRA > out.log",
    "settings.env": "export DEPTH=1",
    "c.json": '{"plugin": "extra"}',
    "extra.py": "batch = 4",
    "out.log": "mine",
}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    write_script(
        folder,
        """
        plugin = __import__(json.loads(Path(sys.argv[2]).read_text())["plugin"])
        os.getenv("TOKEN"), os.path.exists("resume.pt")
        model = Net()
        model.register_forward_pre_hook(lambda *_: time.sleep(float(os.environ["PAUSE"])))
        train(model, loader(plugin.batch))
        """,
    )
    for name, text in (FILES | {"mine.yaml": json.dumps(SWEEP)}).items():
        (folder / name).write_text(text)
    empty_store(folder)
    done = scalesweep("run", "mine.yaml", "--device", "cpu", cwd=folder, env=os.environ | {"TOKEN": "hunter2"})
    assert done.returncode == 0, done.stderr
    return folder, done


def test_the_sweep_says_what_it_did_to_the_script(swept):
    folder, done = swept
    assert "--side-effects" in done.stderr and "wrapped in DDP" in done.stderr and "wrapped_in_ddp (1 of" in done.stdout
    assert (folder / "out.log").read_text() == "mine"
    assert "hunter2" not in (folder / "results/mine/inputs.json").read_text()


def test_variables_are_settings_everywhere_and_threads_are_not(swept):
    folder, _ = swept
    summary = load(folder / "results/mine")
    (effect,) = effects(summary).query("axis == 'env_PAUSE'").itertuples()
    assert (effect.value, effect.against) == ("0.04", "0") and effect.ratio == pytest.approx(1 / 3, rel=0.01)
    assert scaling(summary).query("gpus == 2")["baseline_gpus"].tolist() == [1]
    assert summary[["input_ms", "transfer_ms", "host_ms", "compute_ms", "communication_ms"]].notna().all(axis=None)
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    for trial in pd.read_parquet(folder / "results/mine/trials.parquet").itertuples():
        assert client.get_run(trial.mlflow_run_id).data.params["env_PAUSE"] == trial.env_PAUSE


@pytest.mark.parametrize("name", ["train.py", "c.json", "extra.py", "settings.env", "resume.pt", "TOKEN", "EXTRA"])
def test_a_stored_trial_is_not_reused_once_what_it_read_has_changed(swept, monkeypatch, name):
    folder, _ = swept
    monkeypatch.setenv("TOKEN", "hunter2")
    path = folder / name
    before = path.read_text() if path.exists() else None
    if name.isupper():
        monkeypatch.setenv(name, "other")
    else:
        path.write_text(f"{before}\nmore=1")
    try:
        with pytest.raises(InputError, match=f"{name} has changed"):
            run(folder / "mine.yaml", folder / "results/mine", mlflow=f"sqlite:///{folder}/mlflow.db")
    finally:
        path.write_text(before) if before else path.unlink(missing_ok=True)


def test_it_is_reused_after_a_comment_or_an_unrelated_change(swept):
    folder, _ = swept
    before = pd.read_parquet(folder / "results/mine/trials.parquet")
    (folder / "extra.py").write_text("batch = 4  # rows")
    (folder / "out.log").write_text("mine")
    (folder / "unrelated.py").touch()
    variables = os.environ | {"TOKEN": "hunter2", "UNRELATED": "1"}
    done = scalesweep("run", "mine.yaml", "--device", "cpu", cwd=folder, env=variables)
    assert done.returncode == 0
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "results/mine/trials.parquet"), before)


def test_a_killed_driver_leaves_the_files_as_they_were(tmp_path):
    (tmp_path / "ckpt.pt").write_text("mine")
    listener = socket.socket(type=socket.SOCK_DGRAM, family=socket.AF_UNIX)  # no file of the script's is real
    listener.bind(address := f"\0scalesweep-test-{os.getpid()}"), listener.settimeout(120)
    code = f"""
        import socket
        torch.save(Net(), "ckpt.pt")
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(str(os.getpid()).encode(), {address!r})
        time.sleep(600)
        """
    write_script(tmp_path, code), empty_store(tmp_path)
    command = [*SCALESWEEP, "run", "--device", "cpu", "--", "python", "train.py"]
    with listener, subprocess.Popen(command, cwd=tmp_path) as driver:
        pid = int(listener.recv(64))
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    until(lambda: not alive(pid))
    for process in filter(lambda each: alive(each.pid), family):
        process.terminate()
    assert (tmp_path / "ckpt.pt").read_text() == "mine"
