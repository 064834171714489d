"""Stacks of a running process, from py-spy. It reads them from outside, so it suits any interpreter and stops none."""

import ctypes
import json
import re
import signal
import statistics
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_PER_SECOND = 200
_MOST_LOST = 5  # for each stack that was seen once
_PR_SET_PTRACER = 0x59616D61


class Frame(NamedTuple):
    file: str
    line: int
    function: str  # with its class, where Python records that

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]


Stack = tuple[Frame, ...]  # from the outermost in
Samples = dict[Stack, float]


def admit(pid: int) -> None:
    """Lets that process's children read this one, which most distributions allow only to its ancestors."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, pid, 0, 0, 0)


class Sampler:
    def __init__(self, program: str, pid: int, folder: str, main: bool = True) -> None:
        """It samples the main thread, or else the other threads while they are at work."""
        self._pid, self._main, self._file = pid, main, Path(tempfile.mkdtemp(dir=folder), "stacks.json")
        options = ["--nonblocking", "--full-filenames", "--format=speedscope", f"--rate={_PER_SECOND}"]
        if main:
            options.append("--idle")
        self._process = subprocess.Popen(
            [program, "record", f"--pid={pid}", f"--output={self._file}", *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )

    def wait_until_sampling(self) -> None:
        assert self._process.stdout
        self._process.stdout.readline()

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def stacks(self) -> Samples:
        """There are none if the host forbids reading the process, and py-spy has said why."""
        try:
            said, _ = self._process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return {}
        if not self._file.is_file() or not self._file.stat().st_size:
            return {}
        taken = json.loads(self._file.read_bytes())
        frames = [Frame(each["file"], each["line"], each["name"]) for each in taken["shared"]["frames"]]
        threads = [each for each in taken["profiles"] if each["name"].split()[1] == str(self._pid)]
        threads = threads or [each for each in taken["profiles"] if "MainThread" in each["name"]]
        if not self._main:
            threads = [each for each in taken["profiles"] if each not in threads]
        counts = Counter(stack for thread in threads for stack in _whole(thread["samples"], frames))
        failed = sum(map(int, re.findall(rb"Errors: (\d+)", said)))
        lost = failed + sum(len(thread["samples"]) for thread in threads) - counts.total()
        return _made_up_for(counts, lost if self._main else 0)


def _made_up_for(counts: Counter[Stack], lost: int) -> Samples:
    """Samples are lost while the stack keeps changing, which can be half of those in a library's Python.

    Such code is also where stacks are seen only once, whereas a long kernel shows the same one again and again.
    """
    rare = sum(count == 1 for count in counts.values())
    return {stack: count + (min(lost / rare, _MOST_LOST) if count == 1 else 0) for stack, count in counts.items()}


def _whole(samples: list[list[int]], frames: list[Frame]) -> list[Stack]:
    """A stack that changed while it was read may lack its outer frames, and so the user's line."""
    stacks = [tuple(frames[at] for at in sample) for sample in samples if sample]
    root = statistics.mode(stack[0].file for stack in stacks) if stacks else None
    return [stack for stack in stacks if stack[0].file == root]
