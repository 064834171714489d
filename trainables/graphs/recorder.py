"""All that CUDA itself is asked to do for a graph."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from scalesweep.trainables.training.rerun import CAPTURING, is_crowded
from scalesweep.trainables.training.tally import StepAside


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for all captures, since each stream keeps memory of its own."""
    return torch.cuda.Stream(device)


def _make_room(device: torch.device) -> None:
    """A capture cannot take over what the allocator has cached, and giving that back takes long."""
    if is_crowded(device):
        torch.cuda.empty_cache()


class Recorder:
    """For one call of a model. Its graphs share their memory."""

    is_recording = staticmethod(torch.cuda.is_current_stream_capturing)

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise StepAside("the model is not on a GPU")
        self._device, self._stream, self._pool = device, _side_stream(device), torch.cuda.graph_pool_handle()

    @staticmethod
    def has_room(device: torch.device) -> bool:
        """Each capture keeps its memory. After another, a call that is not captured must still fit."""
        _make_room(device)
        return not is_crowded(device)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """On the stream that records, which cannot be the default one."""
        with CAPTURING:
            torch.cuda.synchronize(self._device)
            try:
                with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                    yield
            finally:
                torch.cuda.synchronize(self._device)

    @contextlib.contextmanager
    def without_waiting(self) -> Iterator[None]:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(each.message) for each in said):
            raise StepAside("the model waits for the card, as `.item()` does")

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays it. Nothing runs on the card now."""
        graph = torch.cuda.CUDAGraph()
        _make_room(self._device)
        with self.aside():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # a loader's thread pins meanwhile
            try:
                work()
            except BaseException:
                self._abandon(graph)
                raise
            graph.capture_end()
        return graph.replay

    def _abandon(self, graph: Any) -> None:
        """A spoilt capture leaves the allocator and the random generator recording. A sound one resets the latter."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a graph is empty
            try:
                graph.capture_end()
            except RuntimeError:
                with contextlib.suppress(RuntimeError, AttributeError):
                    torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                sound = torch.cuda.CUDAGraph()
                sound.capture_begin(capture_error_mode="thread_local")
                sound.capture_end()
