"""Where a rank's output goes: to its log, directly or through a terminal."""

import contextlib
import fcntl
import os
import pty
import termios
from pathlib import Path

_KEPT_BYTES = 2**18


class Output:
    def __init__(self, log: Path, terminal: bool) -> None:
        self._log = log
        self._file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._terminal = pty.openpty() if terminal else None
        if self._terminal:
            screen, device = self._terminal
            os.set_blocking(screen, False)
            termios.tcsetwinsize(device, (40, 120))
            modes = termios.tcgetattr(device)
            modes[1] &= ~termios.OPOST  # lines end as they do in a file
            termios.tcsetattr(device, termios.TCSANOW, modes)

    def adopt(self) -> None:
        """Called in the rank, once it leads a session of its own."""
        if self._terminal:
            fcntl.ioctl(self._terminal[1], termios.TIOCSCTTY, 0)
            os.dup2(self._terminal[1], 0)
            os.environ.setdefault("TERM", "xterm")
        for stream in (1, 2):
            os.dup2(self._terminal[1] if self._terminal else self._file, stream)

    def collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._terminal:
                os.write(self._file, os.read(self._terminal[0], 2**16))

    def text(self) -> str:
        """The latest."""
        self.collect()
        with self._log.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _KEPT_BYTES))
            return file.read().decode(errors="replace")

    def clear(self) -> None:
        os.ftruncate(self._file, 0)

    def close(self) -> None:
        for descriptor in (self._file, *(self._terminal or ())):
            os.close(descriptor)
