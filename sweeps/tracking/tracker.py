"""The driver's end of MLflow. It imports none of it, and waits for it only when the sweep is over."""

import contextlib
import json
import os
import queue
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import psutil

from scalesweep.sweeps.tracking.ignoring import ignore
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.secrets import redact

_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql", "azureml", "arn")
_SILENCE_SECONDS, _NICENESS = 60, 5
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "OMP_NUM_THREADS": "1",
}


def resolve(uri: str | None) -> str:
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or "mlflow.db"
    if "://" not in uri and uri.endswith((".db", ".sqlite")):
        return f"sqlite:///{quote(str(Path(uri).expanduser().absolute()), safe='/ ')}"
    if uri.startswith("file:") and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("1", "true"):
        return uri
    if re.split("[:+]", uri)[0] not in _SCHEMES:
        raise InputError(
            redact(f"MLflow cannot use '{uri}'. Give --mlflow http://HOST:PORT, a database URI, or a file.db.")
        )
    return uri


class Tracker:
    def __init__(self, uri: str) -> None:
        self.uri = redact(uri)
        self.run_ids: dict[str, str] = {}
        self.error: str | None = None
        self._view = ""  # the page that lists the sweep's points
        self._replies: queue.Queue[dict[str, Any]] = queue.Queue()
        self._requests: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._followed = threading.Event()
        database = Path(unquote(uri.removeprefix("sqlite:///"))).absolute()
        self._is_ready = uri.startswith("http") or database.is_file()
        if uri.startswith("sqlite:///") and not self._is_ready:
            ignore(database)
        if not uri.startswith("http"):
            ignore(Path("mlruns").absolute())  # where MLflow keeps a new experiment's files
        ours, theirs = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "scalesweep.sweeps.tracking.mirror", str(theirs)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs],
            env=_SETTINGS | dict(os.environ) | {"MLFLOW_TRACKING_URI": uri},
            start_new_session=True,  # it outlives a Ctrl-C or a kill, just long enough to close its runs
        )
        os.close(theirs)
        threading.Thread(target=self._read, args=[ours], daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    def _read(self, descriptor: int) -> None:
        with os.fdopen(descriptor) as replies:
            for reply in map(json.loads, replies):
                if "trial" in reply:
                    self.run_ids[reply["trial"]] = reply["run"]
                self._view = reply.get("view", self._view)
                if reply.get("done") == "follow":
                    self._followed.set()
                if reply.get("done") == "connect":
                    self.error = reply.get("error")
                self._replies.put(reply)
        self._replies.put({"error": "its client stopped", "done": None})

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            while request := self._requests.get():
                pipe.write(json.dumps(request).encode() + b"\n")
                pipe.flush()

    def follow(self, folder: str) -> None:
        self._requests.put({"do": "follow", "folder": folder})

    def wait_until_quiet(self) -> None:
        """Making a database takes a core for many seconds. A server that does not answer takes none."""
        if self._is_ready:  # the client then starts sooner than any trial
            return
        process = psutil.Process(self._process.pid)
        with contextlib.suppress(psutil.Error):
            process.cpu_percent()
            for _ in range(2 * _SILENCE_SECONDS):
                if self._followed.wait(0.5) or process.cpu_percent() < 5:
                    return

    def directions(self) -> str:
        """A bare `mlflow ui` would prefer an old mlruns folder."""
        if self.uri.startswith("http"):
            return f"{self.uri.rstrip('/')}/{self._view}"
        return f"run mlflow ui --backend-store-uri {shlex.quote(self.uri)} and open http://127.0.0.1:5000/{self._view}"

    def yield_cores(self) -> None:
        """From here on trials go before it. It cannot be undone, so the client keeps enough to end on a busy host."""
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _NICENESS)

    def log(self, trial: str) -> None:
        self._requests.put({"do": "trial", "part": f"parts/{trial}.parquet"})

    def flush(self) -> None:
        self._ask({"do": "flush"})

    def conclude(self, status: str, answer: dict[str, str], metrics: dict[str, float], traces: list[str]) -> None:
        if not self.error:
            content = {"status": status, "answer": answer, "metrics": metrics, "traces": traces}
            self._ask({"do": "conclude", "with": content})

    def _ask(self, request: dict[str, Any]) -> None:
        self._requests.put(request)
        try:
            while (reply := self._replies.get(timeout=_SILENCE_SECONDS)).get("done", "") not in (request["do"], None):
                pass
            self.error = reply.get("error")
        except queue.Empty:
            self.error = f"no answer in {_SILENCE_SECONDS} s"

    def close(self) -> None:
        """Never kills a client that is at work: a database stopped while its tables are being made stays broken."""
        self._requests.put(None)
        if self.error:
            self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SILENCE_SECONDS)
