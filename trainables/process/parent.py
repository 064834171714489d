"""The warm parent: imports torch once, never starts CUDA, and forks each trial's ranks.

Run as a program by `node.Node`, with the descriptor of their connection as its argument.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys
from multiprocessing.connection import Connection

_PRELOAD = ("torch._dynamo", "torchvision", "torch.distributed.fsdp", "torch.utils.flop_counter")
_POLL_SECONDS = 0.04


def serve(connection: Connection) -> None:
    from scalesweep.trainables.process.foreground import PR_SET_CHILD_SUBREAPER, prctl
    from scalesweep.trainables.process.supervisor import Supervisor

    for name in _PRELOAD:
        with contextlib.suppress(Exception):  # a workload that needs a broken package will say so itself
            importlib.import_module(name)
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    gc.freeze()  # or each fork's first full collection would copy, and walk, all of torch
    gc.enable()
    connection.send("ready")
    waiting: Supervisor | None = None  # whose ranks have stayed
    try:
        while True:
            order, supervisor, waiting = connection.recv(), waiting, None
            if supervisor and not supervisor.go_on(*order):
                supervisor.close()
                supervisor = None
            supervisor = supervisor or Supervisor(*order)
            try:
                state = None
                while not supervisor.meters.serve([connection], _POLL_SECONDS):
                    if not state and (state := supervisor.poll()):
                        connection.send(state)
                connection.recv()
            finally:
                result = supervisor.stop()
                waiting = supervisor if supervisor.stays() else None
            connection.send(result)
    finally:
        if waiting:
            waiting.close()


def main() -> None:
    # Ray kills an actor's children outright. As an orphan, this process sees the connection close and cleans up.
    if os.fork():
        os._exit(0)
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)  # Ray's workers run at nice 15
    gc.disable()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)


if __name__ == "__main__":
    main()
