import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

# Tests run side by side, where threads that spin while they wait would take each other's cores.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}

import forks
import pandas as pd
import pytest
from hypothesis import settings
from warm import Cold

from scalesweep.analysis.diagnosis.split import diagnose
from scalesweep.analysis.record.profiles import examine
from scalesweep.analysis.record.schema import trials_table
from scalesweep.sweeps.config import spec
from scalesweep.trainables.process import cards, host
from scalesweep.trainables.process.node import Node
from scalesweep.trainables.process.trial import run_trial
from scalesweep.trainables.vocabulary.job import NodeShare
from support import BRIEF, HERE, KNOWN, write_script

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0", "RAY_enable_worker_prestart": "0"}
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE / "site-packages"), os.getenv("PYTHONPATH")]))


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        os.environ[forks.FOLDER] = stack.enter_context(tempfile.TemporaryDirectory())
        for name in forks.SERVERS:
            stack.enter_context(subprocess.Popen([sys.executable, "-Pum", "forks", name], stdin=subprocess.PIPE))


def pytest_collection_modifyitems(items):
    """Files run side by side, so the long ones begin first."""
    first = ("test_cluster", "test_run", "test_docs", "test_slurm", "test_proof", "test_same", "test_l", "test_files")
    items.sort(key=lambda item: next((at for at, name in enumerate(first) if item.path.name.startswith(name)), 99))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that is marked `alone` waits at a gate until the others have ended, and keeps new ones out."""
    with Path(os.environ[forks.FOLDER], "gate").open("w") as gate, Path(f"{gate.name}-room").open("w") as room:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(room, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(room, fcntl.LOCK_UN)  # a fork may still have it open


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (shutil.which("nvidia-smi") and cards.count()):
        pytest.skip("needs an NVIDIA card")


@pytest.fixture(scope="session")
def node():
    warm = Node()
    yield warm
    warm.close()


@pytest.fixture
def trial(node, request, tmp_path):
    """Runs one real trial without Ray: of a function in known.py, a shipped workload, or a script.

    In a test marked `gpu` it runs on the first card, which several ranks share. A script is forked with torch loaded,
    except in a test marked `cold` or `gpu`, where it is started as users' scripts are.
    """
    device = "cuda" if request.node.get_closest_marker("gpu") else "cpu"

    sweep_id = uuid.uuid4().hex

    def run(
        function=None, params=None, *, shipped=None, script=None, probe=False, measure=None, job=None, on=node, **grid
    ):
        what = {"command": script} if script else {"workload": shipped or f"{KNOWN}:{function}"}
        content = {"grid": grid if script else {"batch_per_gpu": 4} | grid, "params": params or {}}
        if "global_batch" in grid:
            content["grid"] = grid
        sweep = spec.load(what | content | {"measure": BRIEF | (measure or {})}, {})
        (point,) = sweep.points
        job = replace(
            sweep.job(point, device, nodes=1), folder=str(tmp_path), probe=probe, sweep_id=sweep_id, **job or {}
        )
        if device == "cuda" or request.node.get_closest_marker("cold"):
            job = Cold(**vars(job))
        node_share = NodeShare(cards=("0",) * job.settings["gpus"] if device == "cuda" else (), port=host.free_port())
        outcome = run_trial(job, [on], [node_share])
        print(outcome.status, outcome.error, outcome.flags, outcome.log[-3000:])
        if probe and outcome.status == "ok":
            row = dict(job.settings) | outcome.figures | {"device": device, "flags": ",".join(outcome.flags)}
            found = diagnose(trials_table([row]).to_pandas()).iloc[0]
            outcome.figures.update({name: None if pd.isna(value) else value for name, value in found.items()})
            outcome.figures["ceiling"] = found["headroom"] * outcome.figures["samples_per_s"]
            if outcome.profiles:
                trace = examine(row | {"point": "", "trial": ""}, outcome.profiles, pd.DataFrame(outcome.steps[0]))
                outcome.figures.update(trace["metadata"]["scalesweep"])
        return outcome

    return run


@pytest.fixture
def script(trial, tmp_path):
    """Runs a trial of a few lines of training code, which may use all that support/scripts/parts.py has."""

    def run(code, command="python train.py", **options):
        write_script(tmp_path, code)
        with contextlib.chdir(tmp_path):
            return trial(script=command, **options)

    return run
