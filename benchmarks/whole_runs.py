"""Does a recipe hold to a run's end? python benchmarks/whole_runs.py FOLDER OUT [SCRIPT...] [--budget 3m]

Each script is tuned, and then run under `apply` and as it is, by stopwatch. Two more plain runs, from other seeds, show
how far its final figure moves by chance. Those run first, side by side, since they are not timed.
Each run has an empty compiler's cache, as the tuning had.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCALESWEEP = [sys.executable, "-m", "scalesweep.sweeps"]
# The folder, the command, the epochs that are run and the option for them, its option for a seed, and its final figure.
# The GPTs count steps. cifar100 has neither option, and is ended at that line.
SCRIPTS = {
    "mnist": ("examples/mnist", "main.py", 4, "--epochs {epochs}", "--seed", r"Accuracy: (\d+)/"),
    "lstm": (
        *("examples/word_language_model", "main.py --accel"),
        *(2, "--epochs {epochs} --save {seed}.pt", "--seed", r"test ppl +([\d.]+)"),
    ),
    "vae": ("examples/vae", "main.py", 4, "--epochs {epochs}", "--seed", r"Test set loss: ([\d.]+)"),
    "mingpt": (
        *("minGPT", "chargpt.py"),
        *(1000, "--trainer.max_iters={epochs} --system.seed={seed}", "", r"train loss ([\d.]+)"),
    ),
    "nanogpt": (
        *("nanoGPT", "train.py config/train_shakespeare_char.py"),
        *(1000, "--max_iters={epochs}", "", r"val loss ([\d.]+)"),
    ),
    "cifar100": (
        *("cifar100", "made_up_data.py -net vgg16 -gpu"),
        *(8, "", "", r"Epoch: 8, Average loss: ([\d.]+, Acc\w+: [\d.]+)"),
    ),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("scripts", nargs="*", default=SCRIPTS)
parser.add_argument("--budget", default="5m")
parser.add_argument("--seeds", type=int, default=3, help="of the plain script")
options = parser.parse_intermixed_args()
options.out.mkdir(exist_ok=True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would pass on ignoring it


@contextlib.contextmanager
def cold():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        yield os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}


def train(name, seed, *launcher):
    """Its final figure, its seconds, and what `apply` said."""
    folder, command, epochs, shorter, seeding, figure = SCRIPTS[name]
    words = [
        *launcher,
        "python",
        "-u",
        *f"{command} {shorter.format(seed=seed, epochs=epochs)}".split(),
        *([seeding, str(seed)] if seeding else []),
    ]
    began, lines, seconds = time.monotonic(), [], None
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with cold() as variables, subprocess.Popen(words, cwd=options.folder / folder, env=variables, **how) as run:
        for line in run.stdout:
            lines.append(line)
            if not shorter and not seconds and re.search(figure, line):
                seconds = time.monotonic() - began
                os.killpg(run.pid, signal.SIGINT) if not launcher else run.send_signal(signal.SIGINT)
    found = re.findall(figure, "".join(lines)) or ["".join(lines[-20:])]
    return found[-1], seconds or time.monotonic() - began, "".join(line for line in lines if "scalesweep: " in line)


with ThreadPoolExecutor() as pool:
    seeded = {
        name: [pool.submit(train, name, seed) for seed in range(2, 1 + options.seeds)] for name in options.scripts
    }
for name in options.scripts:
    folder, command, epochs, shorter, *_ = SCRIPTS[name]
    out, began = options.out.absolute() / name, time.monotonic()
    how = ["--out", out, "--budget", options.budget, "--mlflow", options.out.absolute() / "mlflow.db"]
    tune = [
        *SCALESWEEP,
        "tune",
        *how,
        f"--set=name={name}",
        f"--{'steps' if 'max_iters' in shorter else 'epochs'}={epochs}",
        "--",
        "python",
        *command.split(),
    ]
    with cold() as variables:
        subprocess.run(tune, cwd=options.folder / folder, env=variables, check=True)
    tune_s, recipe = time.monotonic() - began, json.loads((out / "recipe.json").read_text())
    applied, tuned_s, said = train(name, 1, *SCALESWEEP, "apply", out, "--")
    print(said, end="", flush=True)
    plain, plain_s, _ = train(name, 1)
    others = [each.result()[0] for each in seeded[name]]
    print(
        f"{name}: in {tune_s:.0f} s tune said {recipe['gain']:.2f}x, and that {recipe['run_s_before'] or 0:.1f} s "
        f"would become {recipe['run_s'] or 0:.1f} s; by stopwatch {plain_s:.1f} s became {tuned_s:.1f} s, "
        f"{plain_s / tuned_s:.2f}x; it ends at {applied}, plain seeds at {[plain, *others]}",
        flush=True,
    )
