"""Does a recipe hold to a run's end? python benchmarks/whole_runs.py FOLDER OUT [SCRIPT...]

OUT is what tuning.py has just written on this machine. A shortened run of each script is made under `apply` and as it
is, by stopwatch, each with an empty compiler's cache. More plain runs, from other seeds, show how far its final figure
moves by chance. Those run first, side by side, since they are not timed. OUT gets each run's lines, with their times.
With --patched, the script with its recipe.patch runs in place of the plain one.
"""

import argparse
import os
import pty
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from public_scripts import MODERN, SCRIPTS
from pyarrow import parquet

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.recipes import load_recipe
from scalesweep.analysis.stats.runs import Length
from scalesweep.sweeps.planners.tune import promise


class Short(NamedTuple):
    length: Length
    figure: str  # the last of these is its result
    options: str = ""  # that set the length and the seed
    until: str = ""  # without such options, it is ended at this line


RUNS = {  # meant to be long enough that Python's end, which no promise counts, is little of each
    "mnist": Short(Length(epochs=14), r"Accuracy: (\d+)/", "--epochs 14 --seed {seed}"),
    "vae": Short(Length(epochs=20), r"Test set loss: ([\d.]+)", "--epochs 20 --seed {seed}"),
    "lstm": Short(Length(epochs=4), r"test ppl +([\d.]+)", "--epochs 4 --save {seed}.pt --seed {seed}"),
    "cifar": Short(Length(epochs=8), r"Acc: ([\d.]+)%", until="Epoch: 8"),
    "mingpt": Short(Length(steps=2500), r"train loss ([\d.]+)", "--trainer.max_iters=2500 --system.seed={seed}"),
    "nanogpt": Short(Length(steps=1001), r"val loss ([\d.]+)", "--max_iters=1000"),
    "cifar100": Short(Length(epochs=10), r"Accuracy: ([\d.]+)", until="Test set: Epoch: 10"),
    "pna": Short(Length(epochs=14), r"Test: ([\d.]+)", until="Epoch: 14"),
    "bert": Short(Length(epochs=1), r"'accuracy': ([\d.]+)", until="epoch 0:"),
    "lora": Short(Length(epochs=1), r"train_loss': '?([\d.]+)", "--num_epochs 1"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("scripts", nargs="*", default=RUNS)
parser.add_argument("--seeds", type=int, default=3, help="of the plain script")
parser.add_argument("--patched", action="store_true")
options = parser.parse_intermixed_args()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would pass on ignoring it
_, terminal = pty.openpty()  # cifar asks for its width


def train(name, seed, *launcher):
    """Its final figure, its seconds, and what `apply` said."""
    script, short = (SCRIPTS | MODERN)[name], RUNS[name]
    words = [*launcher, "python", "-u", *f"{script.arguments()} {short.options.format(seed=seed)}".split()]
    how = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    began, lines, seconds = time.monotonic(), [], None
    log = options.out / f"{name}-{'applied' if launcher else seed}.log"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, log.open("w") as timed:
        how |= {"env": os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}, "start_new_session": True}
        with subprocess.Popen(words, cwd=options.folder / script.folder, **how) as run:
            for line in run.stdout:
                timed.write(f"{time.monotonic() - began:7.2f} {line}")
                lines += [line] * (not seconds or "scalesweep: " in line)
                if short.until and not seconds and short.until in line:
                    seconds = time.monotonic() - began
                    run.send_signal(signal.SIGINT) if launcher else os.killpg(run.pid, signal.SIGINT)
        seconds = seconds or time.monotonic() - began
    found = re.findall(short.figure, "".join(lines)) or ["".join(lines[-20:])]
    return found[-1], seconds, "".join(line for line in lines if "scalesweep: " in line)


def train_patched(name, patch):
    folder = options.folder / (SCRIPTS | MODERN)[name].folder
    subprocess.run(["git", "apply", patch], cwd=folder, check=True)
    try:
        return train(name, 1)
    finally:
        subprocess.run(["git", "apply", "--reverse", patch], cwd=folder, check=True)


with ThreadPoolExecutor() as pool:
    seeded = {
        name: [pool.submit(train, name, seed) for seed in range(2, 1 + options.seeds)] for name in options.scripts
    }
for name in options.scripts:
    out = options.out.absolute() / name
    recipe = load_recipe(Folder(out))
    rows = parquet.read_table(out / "trials.parquet").to_pylist()
    promise(recipe, rows[0], rows, RUNS[name].length)
    applied, tuned_s, said = train(name, 1, sys.executable, "-m", "scalesweep.sweeps", "apply", out, "--")
    print(said, end="", flush=True)
    if options.patched:
        patched, patched_s, _ = train_patched(name, out / "recipe.patch")
        print(f"{name}: {tuned_s:.1f} s under apply and {patched_s:.1f} s patched, ending at {applied} and {patched}")
        continue
    plain, plain_s, _ = train(name, 1)
    print(
        f"{name}: tune said that {recipe.run_s_before or 0:.1f} s would become {recipe.run_s or 0:.1f} s; "
        f"by stopwatch {plain_s:.1f} s became {tuned_s:.1f} s, {plain_s / tuned_s:.2f}x; "
        f"it ends at {applied}, plain seeds at {[plain, *(each.result()[0] for each in seeded[name])]}",
        flush=True,
    )
