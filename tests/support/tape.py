"""A CUDA graph's stand-in on the CPU: it replays the recorded operators on the recorded memory, and no Python."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scalesweep.trainables.training import batches


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            frozen = batches.map_leaves(lambda x: x.data if torch.is_tensor(x) else x, (args, kwargs or {}, result))
            self.calls.append((operator, *frozen))
        return result

    def replay(self):
        with torch.no_grad(), torch._C._DisableAutocast():
            for operator, args, kwargs, result in self.calls:
                with torch.set_grad_enabled("mkldnn_rnn_layer." in str(operator)):  # or it returns no workspace
                    made = operator(*args, **kwargs)
                for recorded, new in zip(batches.tensors(result), batches.tensors(made), strict=True):
                    if recorded.data_ptr() != new.data_ptr():
                        recorded.copy_(new)


class Recorder:
    aside = without_waiting = staticmethod(contextlib.nullcontext)
    is_recording = bool

    def __init__(self, device):
        pass

    @staticmethod
    def has_room(device):
        return True

    def record(self, work):
        with _Tape() as tape:
            work()
        return tape.replay
