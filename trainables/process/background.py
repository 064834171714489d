"""One node's ranks of a real training on a cluster. They start as a trial's did, and keep what they write."""

import codecs
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

from scalesweep.trainables.process import command, variables
from scalesweep.trainables.process.foreground import PR_SET_PDEATHSIG, accounts_in, prctl
from scalesweep.trainables.vocabulary.job import Invalid, Job, NodeShare, RankSetup


class Background:
    def __init__(self, job: Job, node_share: NodeShare, threads: str | None) -> None:
        self._mailbox = tempfile.TemporaryDirectory(prefix="scalesweep-", ignore_cleanup_errors=True)
        self._decoder, self._ranks = codecs.getincrementaldecoder("utf-8")("replace"), []
        self._output, written = os.pipe()
        os.set_blocking(self._output, False)
        count = job.local_ranks(node_share.nodes)
        for local_rank in range(count):
            setup = RankSetup(job, node_share, node_share.node * count + local_rank, self._mailbox.name)
            rank = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(local_rank)],
                stdin=subprocess.DEVNULL,
                stdout=written,
                stderr=written,
                env=variables.of_node(threads) | setup.exported(),
                start_new_session=True,
            )
            self._ranks.append(rank)
        os.close(written)

    def poll(self) -> tuple[list[int | None], str]:
        """Each rank's exit status, and what they have printed since the last call."""
        statuses, printed = [rank.poll() for rank in self._ranks], b""
        with contextlib.suppress(BlockingIOError):
            while len(printed) < 2**22 and (more := os.read(self._output, 2**16)):
                printed += more
        return statuses, self._decoder.decode(printed)

    def send(self, number: int) -> None:
        for rank in self._ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, number)

    def accounts(self) -> list[dict[str, Any]]:
        return accounts_in(self._mailbox.name)

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self._mailbox.cleanup()


if __name__ == "__main__":
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block some, and children inherit that
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    variables.set_for_rank(told := RankSetup.inherited(), int(sys.argv[1]))
    os.chdir(told.job.folder)
    try:
        command.execute(told)
    except Invalid as error:
        sys.exit(f"error: {error}")
