"""Is a watched script's rate its own? python benchmarks/watching.py [SECONDS [REPEATS [SCRIPT...]]]

For each script in scripts/: scalesweep's figure against the script's own stopwatch, both in the process being watched
and in a run of its own. The gap between the two stopwatches is what watching costs, and the host's drift.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from scalesweep.trainables.process import cards, host
from scalesweep.trainables.process.node import Node
from scalesweep.trainables.process.trial import run_trial
from scalesweep.trainables.vocabulary.axes import AXES
from scalesweep.trainables.vocabulary.job import RANKED, Job, Measure, NodeShare

SECONDS = float(sys.argv[1]) if sys.argv[1:] else 10
REPEATS = int(sys.argv[2]) if sys.argv[2:] else 3
SCRIPTS = sys.argv[3:] or ["plain", "with_ddp", "with_lightning", "with_trainer"]
GPU = bool(cards.count())


def own_rate(output):
    return float(re.findall(r"rate ([\d.]+)", output)[-1])


def rates(node, folder, style):
    """Medians of: scalesweep's figure, the watched script's own, and the script's own when it runs alone."""
    ranked = style == "with_ddp"
    ranks = 2 if ranked and not GPU else 1
    job = Job(
        dict.fromkeys(AXES) | {"gpus": ranks},
        "cuda" if GPU else "cpu",
        folder,
        command=("python", f"{style}.py"),
        measure=Measure(SECONDS, SECONDS),
        modes=(RANKED,) if ranked else (),
    )
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"] * ranked
    variables = os.environ | {"LONG_RUN": str(SECONDS), "OMP_NUM_THREADS": str(host.threads(ranks))}
    found = []
    for _ in range(REPEATS):
        outcome = run_trial(job, [node], [NodeShare(cards=("0",) * GPU, port=host.free_port())])
        assert outcome.status == "ok", outcome
        command = [sys.executable, *torchrun, f"{style}.py"]
        alone = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        found.append((outcome.figures["samples_per_s"], own_rate(outcome.log), own_rate(alone.stdout)))
        print(style, found[-1], file=sys.stderr)
    return map(statistics.median, zip(*found, strict=True))


with tempfile.TemporaryDirectory() as scratch:
    warm, scripts = Node(), shutil.copytree(Path(__file__).with_name("scripts"), f"{scratch}/scripts")
    for name in SCRIPTS:
        ours, inside, alone = rates(warm, scripts, name)
        gaps = f"{ours / inside - 1:+.1%} on itself, {ours / alone - 1:+.1%} on it alone"
        print(f"{name}: {ours:.0f} samples/s, {gaps}; watched, a step is {alone / inside - 1:+.1%} longer", flush=True)
