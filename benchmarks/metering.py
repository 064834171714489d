"""What does being timed cost a short step? python benchmarks/metering.py

One plain loop, which tells the meter of its steps in every other slice of time, so that the host's drift cancels.
"""

import time

import numpy as np
import torch
from loops import DEVICE, now, steps
from scipy import stats

from scalesweep.trainables.job import Measure
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.timing.meter import Meter

PAIRS, SLICE_S = 40, 0.1

params = {} if DEVICE == "cuda" else {"samples": 256, "size": 16}
training = steps("small-cnn", params, 64, "tf32", data="device")
meter = Meter(Clock(torch.device(DEVICE)), Measure(1e6, 1e6))


def step_s(after_step):
    began, count = now(), 0
    while time.monotonic() - began < SLICE_S:
        next(training)
        after_step()
        count += 1
    return (now() - began) / count


pairs = np.array([(step_s(lambda: None), step_s(lambda: meter.step(64, 0, False))) for _ in range(PAIRS + 3)])[3:]
added = 1000 * (pairs[:, 1] - pairs[:, 0])
low, high = stats.ttest_1samp(added, 0).confidence_interval()
print(f"the meter adds {added.mean():.3f} ms (95%: {low:.3f} to {high:.3f}) to {1000 * pairs[:, 0].mean():.2f} ms")
