"""A command that outlives the connection which started it. Its output and its status go to files."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

_SHELL = 'trap : INT; "$@"; echo $? >"$0.draft"; mv "$0.draft" "$0"'


class Job:
    def __init__(self, folder: Path) -> None:
        self._log, self._status, self._pid = folder / "log", folder / "status", folder / "pid"

    @classmethod
    def start(cls, jobs: Path, command: list[str]) -> "Job":
        (folder := jobs / f"{time.strftime('%Y-%m-%d-%H%M%S', time.gmtime())}-{os.getpid()}").mkdir(parents=True)
        job = cls(folder)
        with job._log.open("wb") as log:
            shell = subprocess.Popen(
                ["sh", "-c", _SHELL, job._status, *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        job._pid.write_text(str(shell.pid))
        return job

    @classmethod
    def latest(cls, jobs: Path) -> "Job | None":
        """That is still running, or else of all."""
        known = [cls(each.parent) for each in sorted(jobs.glob("*/pid"), reverse=True)]
        return next(filter(cls._shell, known), known[0] if known else None)

    def _shell(self) -> psutil.Process | None:
        """While it runs. After a reboot, its number may be another process's."""
        with contextlib.suppress(psutil.Error):
            if str(self._status) in (shell := psutil.Process(int(self._pid.read_text()))).cmdline():
                return shell
        return None

    def interrupt(self) -> None:
        if shell := self._shell():
            os.killpg(shell.pid, signal.SIGINT)

    def follow(self, interrupts: bool) -> int:
        """Prints its output from the start, and returns its status. If not it `interrupts`, Ctrl-C only leaves."""
        signal.signal(signal.SIGINT, (lambda *_: self.interrupt()) if interrupts else signal.SIG_DFL)
        with self._log.open("rb") as log:
            is_running = True
            while is_running:
                time.sleep(0.2)
                is_running = self._shell() is not None
                sys.stdout.buffer.write(log.read())
                sys.stdout.flush()
        if self._status.exists():
            return int(self._status.read_text())
        print("It was killed, perhaps with the head. The same command goes on with a sweep.", file=sys.stderr)
        return 1
