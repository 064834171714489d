"""Points in time on the device's own timeline, taken without waiting for it."""

import time
from typing import Any

import torch


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._spare: list[Any] = []

    def mark(self) -> Any:
        if self._stream is None:
            return time.monotonic()
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def recycle(self, mark: Any) -> None:
        """Takes back a mark that will not be read again. Making and freeing one shows in a short step."""
        if self._stream is not None:
            self._spare.append(mark)

    def reached(self, mark: Any) -> bool:
        return self._stream is None or bool(mark.query())

    def wait(self, mark: Any) -> None:
        if self._stream is not None:
            mark.synchronize()

    def between(self, earlier: Any, later: Any) -> float:
        """Seconds between two marks that have been reached."""
        return float(later - earlier if self._stream is None else earlier.elapsed_time(later) / 1000)
