"""Keeps a meter for each rank on a node, and answers their recorders."""

import socket
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from scalesweep.trainables.timing.messages import Hello, address
from scalesweep.trainables.timing.meter import Meter
from scalesweep.trainables.vocabulary.job import Measure


class Meters:
    def __init__(self, mailbox: Path, measure: Measure) -> None:
        self.measure = measure
        self._listener = socket.socket(socket.AF_UNIX)
        with address(mailbox) as path:
            self._listener.bind(path)
        self._listener.listen()
        self._meters: dict[Connection, Any] = {}
        self.stepped_s = 0.0  # by the rank that spoke last

    def serve(self, others: list[Any], seconds: float) -> bool:
        """Waits for a rank's message and answers it. Returns whether one of the others can be read."""
        ready: list[Any] = wait([*others, self._listener, *self._meters], seconds)
        for source in ready:
            if source is self._listener:
                self._meters[Connection(self._listener.accept()[0].detach())] = None
            elif source in self._meters:
                try:
                    self._answer(source)
                except (EOFError, OSError):  # the rank has died, which the supervisor will see
                    del self._meters[source]
                    source.close()
        return any(other in ready for other in others)

    def _answer(self, rank: Connection) -> None:
        message, meter = rank.recv(), self._meters[rank]
        if isinstance(message, Hello):
            self._meters[rank] = Meter(self.measure, message)
        else:
            rank.send(meter.tell(message) if message else meter.report())
            self.stepped_s = meter.stepped_s

    def shorten(self) -> None:
        for meter in filter(None, self._meters.values()):
            meter.shorten()

    def close(self) -> None:
        self._listener.close()
        for rank in self._meters:
            rank.close()
