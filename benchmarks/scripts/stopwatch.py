"""Runs an unedited script with a stopwatch in its process: python stopwatch.py BACKWARDS_PER_STEP SCRIPT [ARGUMENT...]

It shares nothing with scalesweep. It prints the device's time at each step's last backward pass, and stands still
while the model is in eval mode or is being saved.
"""

import collections
import runpy
import sys
import time
from pathlib import Path

import torch

PER_STEP = int(sys.argv[1])
sys.argv = sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).parent.absolute())


class HostEvent:
    def record(self):
        self.time = time.monotonic()

    def query(self):
        return True

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


class Stopwatch:
    def __init__(self):
        self.marks, self.backwards, self.steps, self.ms, self.stopped = collections.deque(), 0, 0, 0, False

    def mark(self, ends_step=False):
        event = torch.cuda.Event(enable_timing=True) if torch.cuda.is_available() else HostEvent()
        event.record()
        self.marks.append((event, self.stopped, ends_step))
        while len(self.marks) > 1 and self.marks[1][0].query():
            earlier, (later, stopped, ends_step) = self.marks.popleft()[0], self.marks[0]
            self.ms += 0 if stopped else earlier.elapsed_time(later)
            if ends_step:
                print(f"\n@{self.steps} {self.ms:.3f}@", flush=True)
                self.steps += 1

    def stop(self, stopped):
        if self.backwards and stopped != self.stopped:
            self.mark()
            self.stopped = stopped


stopwatch, backward, train, save = Stopwatch(), torch.Tensor.backward, torch.nn.Module.train, torch.save


def timed_backward(*args, **kwargs):
    backward(*args, **kwargs)
    stopwatch.backwards += 1
    if stopwatch.backwards == 1:
        stopwatch.mark()
    if stopwatch.backwards % PER_STEP == 0:
        stopwatch.mark(ends_step=True)


def timed_train(module, mode=True):
    stopwatch.stop(not mode)
    return train(module, mode)


def untimed_save(*args, **kwargs):
    before = stopwatch.stopped
    stopwatch.stop(True)
    save(*args, **kwargs)
    stopwatch.stop(before)


torch.Tensor.backward, torch.nn.Module.train, torch.save = timed_backward, timed_train, untimed_save
runpy.run_path(sys.argv[0], run_name="__main__")
