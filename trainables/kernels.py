"""How long the card really computes, from a few profiled steps."""

import torch
from torch.profiler import ProfilerActivity, profile


class KernelTimer:
    def __init__(self) -> None:
        torch.cuda.synchronize()
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._profile.start()

    def stop_ms(self, steps: int) -> float | None:
        """Milliseconds a step in which some compute kernel ran. None where the card cannot be profiled."""
        torch.cuda.synchronize()
        self._profile.stop()
        assert self._profile.profiler and self._profile.profiler.kineto_results
        spans = sorted(
            (event.start_ns(), event.end_ns())
            for event in self._profile.profiler.kineto_results.events()
            if event.device_type() == torch.autograd.DeviceType.CUDA
            and event.device_index() == torch.cuda.current_device()
            and not event.is_user_annotation()
            and not event.name().startswith(("Memcpy HtoD", "Memcpy DtoH", "nccl"))
        )
        busy = reached = 0
        for begin, end in spans:  # kernels on different streams overlap
            busy += max(0, end - max(begin, reached))
            reached = max(reached, end)
        return busy / 1e6 / steps if spans else None
