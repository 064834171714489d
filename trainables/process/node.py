"""The handle on a node's warm parent. It imports no torch."""

import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe

from scalesweep.trainables.process import variables
from scalesweep.trainables.vocabulary.job import Invalid, Job, NodeResult, NodeShare


class Node:
    def __init__(self, threads: str | None = None) -> None:
        self._connection, theirs = Pipe()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the node)
        self._ready = False
        self._state: str | None = None
        with theirs:
            subprocess.run(
                [sys.executable, "-P", "-m", "scalesweep.trainables.process.parent", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._errors,
                stderr=self._errors,
                env=variables.of_node(threads),
            )

    def wait_until_ready(self) -> None:
        try:
            self._ready = self._ready or self._connection.recv() == "ready"
        except (EOFError, ConnectionError):
            self._errors.seek(0)
            last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Invalid(f"{os.uname().nodename} cannot start trials: {last}. Install scalesweep there.") from None

    def start(self, job: Job, node_share: NodeShare) -> None:
        self.wait_until_ready()
        self._state = None
        self._connection.send((job, node_share))

    def poll(self, seconds: float) -> str | None:
        """'done' or 'broken' once the ranks have reported; they live until `stop`."""
        if not self._state and self._connection.poll(seconds):
            self._state = self._connection.recv()
        return self._state

    def stop(self) -> NodeResult:
        self._connection.send("stop")
        while not isinstance(result := self._connection.recv(), NodeResult):
            pass
        return result

    def close(self) -> None:
        self._connection.close()
        self._errors.close()
