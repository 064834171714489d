"""Real servers for the tests, each ended by its own process id."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from mlflow import MlflowClient

from scalesweep.trainables.process.host import free_port
from support import until


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(module, *arguments, cwd, **variables):
    """Yields the server's URL and process."""
    port = free_port()
    command = [sys.executable, "-m", module, *arguments, "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, cwd=cwd, env=os.environ | variables, start_new_session=True, **quiet)
    try:
        until(lambda: answers(port))
        yield f"http://127.0.0.1:{port}", process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def mlflow_server(cwd):
    """A bare `mlflow ui`, less its spare processes."""
    return serving("mlflow", "ui", "--workers", "1", cwd=cwd, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


def runs(uri, name="mine"):
    """The parent run, and its children by trial."""
    client = MlflowClient(uri if isinstance(uri, str) else f"sqlite:///{uri}/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    (parent,) = [run for run in found if "mlflow.parentRunId" not in run.data.tags]
    children = {run.data.tags["scalesweep.trial"]: run for run in found if run is not parent}
    assert len(children) == len(found) - 1, "a trial was logged twice"
    assert {run.data.tags["mlflow.parentRunId"] for run in children.values()} <= {parent.info.run_id}
    return client, parent, children


@contextlib.contextmanager
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path).new_page(viewport={"width": 1400, "height": 1000})
