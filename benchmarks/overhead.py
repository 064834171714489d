"""What does watching cost a 2.5 ms step? python benchmarks/overhead.py [PAIRS [TURNS]]

Watched and plain copies of scripts/short_step.py take turns of 64 steps, so that the host's drift cancels. Processes
differ from each other too, so the interval is over pairs of them.
"""

import os
import subprocess
import sys
from multiprocessing.connection import Listener
from pathlib import Path

import numpy as np
from scipy import stats

from scalesweep.trainables.job import Job, Measure, Seat
from scalesweep.trainables.process import cards, host
from scalesweep.trainables.process.node import Node
from scalesweep.vocabulary.axes import AXES

PAIRS, TURNS = map(int, sys.argv[1:] + ["6", "15"][len(sys.argv) - 1 :])
GPU, FOLDER, STEP_MS = bool(cards.count()), Path(__file__).absolute().with_name("scripts"), 2.5


def start(kind, number):
    address = f"scalesweep-overhead-{os.getpid()}-{kind}-{number}"
    listener, command = Listener(f"\0{address}"), (sys.executable, "short_step.py", address)
    if kind == "plain":
        variables = os.environ | {"OMP_NUM_THREADS": str(host.threads(1))}
        return listener, subprocess.Popen(command, cwd=FOLDER, env=variables).kill
    settings, node = dict.fromkeys(AXES) | {"gpus": 1}, Node()
    job = Job(settings, "cuda" if GPU else "cpu", str(FOLDER), command=command, measure=Measure(1e6, 1e6))
    node.start(job, Seat(cards=("0",) * GPU))
    return listener, node.stop


def turn(script, wait_ms):
    script.send(wait_ms)
    return script.recv()


started = [start(kind, number) for number in range(PAIRS) for kind in ("plain", "watched")]
scripts = [listener.accept() for listener, _ in started]
wait_ms = STEP_MS - 0.5
for _ in range(2):
    wait_ms += STEP_MS - np.median([turn(script, wait_ms) for script in scripts][::2])
times = np.array([[turn(script, wait_ms) for script in scripts] for _ in range(TURNS)])
for _, stop in started:
    stop()
plain, watched = stats.trim_mean(times, 0.1).reshape(PAIRS, 2).T
added = (watched - plain) / plain.mean()
low, high = stats.ttest_1samp(added, 0).confidence_interval()
print(f"watching adds {added.mean():.2%} (95%: {low:.2%} to {high:.2%}) to a {plain.mean():.2f} ms step")
