"""How long does the report of 10,000 trials take? python benchmarks/report.py

The trials are made up; the command that reads them is the real one, timed from outside.
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.made_up import large_grid, store

for points, repeats in [(2_000, 5), (10_000, 1)]:
    with tempfile.TemporaryDirectory() as folder:
        store(*large_grid(points, repeats, random.Random(0)), folder=folder).merge()
        began = time.monotonic()
        command = [sys.executable, "-m", "scalesweep.sweeps", "report", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"{points} points, {repeats} repeats: {time.monotonic() - began:.1f} s, {memory:.2f} GiB")
