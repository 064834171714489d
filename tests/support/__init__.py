"""Helpers that the tests share."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import filelock
import forks
import psutil
import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
KNOWN = HERE / "known.py"
BRIEF = {"min_seconds": 0.3, "max_seconds": 1, "tolerance": 0.05, "timeout_seconds": 120}
SCALESWEEP = [sys.executable, "-m", "scalesweep.sweeps"]


def scalesweep(*arguments, cwd, env=os.environ, **options):
    forked = {forks.DRIVER: "1"} if arguments[0] in ("run", "tune", "report", "compare", "predict", "links") else {}
    command = [*SCALESWEEP, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env | forked, capture_output=True, text=True, **options)


def empty_store(path):
    """Making MLflow's tables takes many seconds, so most tests copy them."""
    with filelock.FileLock(f"{(made := Path(os.environ[forks.FOLDER], 'mlflow.db'))}.lock"):
        if not made.exists():
            code = f"import mlflow; mlflow.MlflowClient('sqlite:///{made}')"
            subprocess.run([sys.executable, "-c", code], cwd=made.parent, check=True)
    return shutil.copy(made, path)


def write_sweep(folder, function="sleepy", **content):
    """JSON is YAML."""
    usual = {"workload": f"{KNOWN}:{function}", "repeats": 1, "measure": BRIEF, "diagnose": False}
    (folder / "mine.yaml").write_text(json.dumps(usual | content))
    return "mine.yaml"


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def heed_ctrl_c():
    """Tests started in a shell's background ignore SIGINT, and their children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def notes(folder, rank=0):
    """What a workload of known.py wrote down from inside."""
    return [json.loads(line) for line in Path(folder, f"{rank}.jsonl").read_text().split("\n")[:-1]]


def write_script(folder, code, name="train.py"):
    shutil.copy(HERE / "scripts/parts.py", folder)
    (folder / name).write_text("from parts import *\n" + textwrap.dedent(code))


def said(outcome):
    """What a script passed to `say`, on all ranks."""
    return [json.loads(line) for line in re.findall(r"^said (\{.*\})$", outcome.log, re.M)]


def assert_figures(outcome, **expected):
    """They are exact on the played clock. On a card the sleeps are real, and the figures need only be there."""
    found = {name: outcome.figures[name] for name in expected}
    assert found == pytest.approx(expected, rel=0.01) if outcome.figures["card"] == "cpu" else all(found.values())


def assert_rate(outcome, expected):
    assert outcome.status == "ok"
    assert_figures(outcome, samples_per_s=expected)
