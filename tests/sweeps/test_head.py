"""What `ray submit` runs on the head."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from scalesweep.sweeps.head.arguments import on_head
from support import ROOT, heed_ctrl_c


@pytest.mark.parametrize(
    ("typed", "run"),
    [
        ("quick", "run quick"),
        ("run quick --out mine", "run quick --out /r/mine"),
        ("tune --out=./results/a/ -- python t.py --out x", "tune --out /r/a -- python t.py --out x"),
        ("-- python t.py", "run -- python t.py"),
        ("run --set=grid.gpus=2 --out s3://b/k s.yaml", "run --set grid.gpus=2 --out s3://b/k s.yaml"),
        ("links", "links --out /l/links.json"),
        ("predict results/a --gpus 2 --links links.json+pcie", "predict /r/a --gpus 2 --links /l/links.json+pcie"),
        ("compare --fail-on-lines results/a /b", "compare --fail-on-lines /r/a /b"),
        ("apply results/a -- python t.py", "apply /r/a --address auto -- python t.py"),
    ],
)
def test_every_command_is_taken_with_its_results_where_the_download_finds_them(typed, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert on_head(shlex.split(typed), "/r", "/l") == shlex.split(run)


@pytest.fixture
def submit(tmp_path):
    """Ann and Bo share a login, and each has copied a study. It submits one of theirs."""
    for number, name in enumerate(("ann", "bo"), 1):
        (study := tmp_path / "scalesweep/studies" / name).mkdir(parents=True)
        os.utime(shutil.copy(ROOT / "sweeps/submit.py", study), (number, number))
        (study / "sweep.yaml").write_text(f"name: of-{name}\ncommand: sleep 1")

    def submit(name, *words):
        sent = shutil.copy2(tmp_path / "scalesweep/studies" / name / "submit.py", tmp_path)
        if "stale" in words:
            os.utime(sent)
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "preexec_fn": heed_ctrl_c}
        return subprocess.Popen([sys.executable, sent, *words], env=os.environ | {"HOME": str(tmp_path)}, **options)

    return submit


def test_colleagues_each_get_their_own_study_or_an_error(submit):
    for name in ("ann", "bo"):
        assert f"of-{name}: 1 points" in submit(name, "plan", "sweep.yaml").communicate()[0]
    assert "ray rsync-up" in submit("bo", "stale").communicate()[0]


def test_a_command_outlives_its_connection_and_can_be_watched_and_stopped(submit, tmp_path):
    command = ["sh", "-c", "echo began; exec sleep 600"]
    start = f"Job.start(Path({str(tmp_path / 'scalesweep/jobs/ann')!r}), {command}).follow(True)"
    code = f"from pathlib import Path; from scalesweep.sweeps.head.jobs import Job; {start}"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, preexec_fn=heed_ctrl_c) as first:
        assert first.stdout.readline() == b"began\n"
        first.kill()
    assert "Nothing has been submitted" in submit("bo", "watch").communicate()[0]
    watching = submit("ann", "watch")
    assert watching.stdout.readline() == "began\n" and watching.poll() is None
    assert submit("ann", "stop").wait() == watching.wait() == 128 + signal.SIGINT
