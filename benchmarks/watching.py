"""Is a watched script's rate its own? python benchmarks/watching.py [SECONDS [REPEATS]]

For four styles of script: scalesweep's figure against the script's own stopwatch, both in the process being watched
and in a run of its own. Then what watching adds to a step, from a model too small to hide it.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from scalesweep.analysis.axes import AXES
from scalesweep.trainables import cards, host
from scalesweep.trainables.job import Job, Measure, Seat
from scalesweep.trainables.node import Node
from scalesweep.trainables.script.start import RANKED
from scalesweep.trainables.trial import run_trial

SECONDS = float(sys.argv[1]) if sys.argv[1:] else 10
REPEATS = int(sys.argv[2]) if sys.argv[2:] else 3
GPU = bool(cards.count())


def own_rate(output):
    return float(re.findall(r"rate ([\d.]+)", output)[-1])


def rates(node, folder, style, seconds, repeats, prefix=()):
    """Medians of: scalesweep's figure, the watched script's own, and the script's own when it runs alone."""
    ranked = style == "with_ddp"
    ranks = 2 if ranked and not GPU else 1
    job = Job(
        dict.fromkeys(AXES) | {"gpus": ranks},
        "cuda" if GPU else "cpu",
        folder,
        command=(*prefix, "python", f"{style}.py"),
        measure=Measure(seconds, seconds),
        mode=RANKED if ranked else None,
    )
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"] * ranked
    variables = os.environ | {"LONG_RUN": str(seconds), "OMP_NUM_THREADS": str(host.threads(ranks))}
    found = []
    for _ in range(repeats):
        outcome = run_trial(job, [node], [Seat(cards=("0",) * GPU, port=host.free_port())])
        assert outcome.status == "ok", outcome
        command = [*prefix, sys.executable, *torchrun, f"{style}.py"]
        alone = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        found.append((outcome.figures["samples_per_s"], own_rate(outcome.log), own_rate(alone.stdout)))
    return map(statistics.median, zip(*found, strict=True))


with tempfile.TemporaryDirectory() as scratch:
    warm, scripts = Node(), shutil.copytree(Path(__file__).with_name("scripts"), f"{scratch}/scripts")
    for name in ("plain", "with_ddp", "with_lightning", "with_trainer"):
        ours, inside, alone = rates(warm, scripts, name, SECONDS, REPEATS)
        print(f"{name}: {ours:.0f} samples/s, {ours / inside - 1:+.1%} on itself, {ours / alone - 1:+.1%} on it alone")
    _, inside, alone = rates(warm, scripts, "plain", 2, max(2, REPEATS), ("env", "WIDTH=1"))
    added = 64 / inside - 64 / alone
    print(f"watching adds {1e6 * added:.0f} us to a {64e6 / alone:.0f} us step: {added / 0.0025:.1%} of 2.5 ms")
