"""Runs the real training as a child that has this process's terminal, and gets its signals."""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from scalesweep.trainables.process import command
from scalesweep.trainables.vocabulary.job import ACCOUNT, Invalid, RankSetup

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def accounts_in(mailbox: str) -> list[dict[str, Any]]:
    """What each process that has trained says of its levers."""
    return [json.loads(path.read_text()) for path in sorted(Path(mailbox).glob(f"*{ACCOUNT}"))]


class Foreground:
    def __init__(self, setup: RankSetup) -> None:
        self._status: int | None = None
        self._mailbox = setup.mailbox
        self._pid = os.fork()
        if not self._pid:
            try:
                prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
                command.execute(setup)
            except Invalid as error:
                print(f"error: {error}", file=sys.stderr, flush=True)
            finally:
                os._exit(2)
        for number in _PASSED_ON:
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _: object) -> None:
        """The terminal sends its Ctrl-C to the child itself, and a second one would cut its clean-up short."""
        if self._status is None and not (number in (signal.SIGINT, signal.SIGQUIT) and _has_terminal()):
            os.kill(self._pid, number)

    def accounts(self) -> list[dict[str, Any]]:
        return accounts_in(self._mailbox)

    def wait(self, seconds: float) -> int | None:
        """Its exit status, which is negative after a signal; or None if it is still running."""
        deadline = time.monotonic() + seconds
        while self._status is None and time.monotonic() < deadline:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
            else:
                time.sleep(0.05)
        return self._status


def _has_terminal() -> bool:
    """Whether this process is in the foreground of one."""
    with contextlib.suppress(OSError), open(os.ctermid()) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
