"""What do other ways gain on the scripts that tuning.py tunes? python benchmarks/rivals.py RIVAL FOLDER [SCRIPT...]

`compile` is torch.compile alone, around each model. All its modes of `--at-once` scripts compile side by side, and are
then timed alone, in turn. `doctor` is `train-doctor fix` (PyPI), with the fewest pairs that it will judge by. That lets
the script write its files, so give it a copy of the folder.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from public_scripts import MODERN, SCRIPTS, trial

ALL = SCRIPTS | MODERN
WRAPPER = Path(__file__).absolute().parent / "scripts/compiled.py"


def rate(name, mode, seconds):
    """In a process for each mode, whose script waits between two trials."""
    os.chdir(options.folder / ALL[name].folder)
    arguments = f"{WRAPPER} {mode} " * bool(mode) + ALL[name].arguments()
    outcome = trial(arguments, {}, seconds, stays=True, continues=True, probe=False, budget_s=options.patience)
    if outcome.error:
        print(name, mode, outcome.error[-300:], flush=True)
    return outcome.figures.get("samples_per_s") or 0


def compiled(names):
    modes = ["", *options.modes.split(",")]
    with contextlib.ExitStack() as stack:
        pools = {(name, mode): stack.enter_context(ProcessPoolExecutor(1)) for name in names for mode in modes}
        begun = {key: pool.submit(rate, *key, 0.5) for key, pool in pools.items()}
        are_running = {key: each.result() for key, each in begun.items()}
        for name in names:
            before, *rates, after = (
                are_running[name, mode] and pools[name, mode].submit(rate, name, mode, 2).result()
                for mode in (*modes, "")
            )
            gains = [each / ((before * after) ** 0.5 or math.nan) for each in rates]
            said = ", ".join(f"{mode} {gain:.2f}x" for mode, gain in zip(modes[1:], gains, strict=True))
            print(f"{name}, over {before:,.0f} and {after:,.0f} samples/s: {said}", flush=True)


def doctored(script):
    with tempfile.TemporaryDirectory() as out:
        Path(out, "stty").write_text("#!/bin/sh\necho 24 120\n")  # cifar asks for a terminal, and is given none
        Path(out, "stty").chmod(0o755)
        variables = os.environ | {"PATH": f"{out}:{os.environ['PATH']}"}
        fix = ["-m", "train_doctor", "fix", "--repeats=4", "--warmup-runs=0", "--steps=20", "--timeout=60", "--json"]
        command = [sys.executable, *fix, "--no-card", f"--out={out}", "--", sys.executable, *script.arguments().split()]
        said = json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=variables).stdout)
    return said["headline"] + "".join(f"\n  {each['describe']}: {each['reason']}" for each in said["candidates"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rival", choices=["compile", "doctor"])
parser.add_argument("folder", type=Path)
parser.add_argument("scripts", nargs="*", default=list(ALL))
parser.add_argument("--modes", default="default,reduce-overhead,max-autotune", help="of compile")
parser.add_argument("--at-once", type=int, default=1)
parser.add_argument("--patience", type=float, default=600, help="seconds, for a compilation")
options = parser.parse_intermixed_args()
options.folder = options.folder.absolute()
if options.rival == "compile":
    for at in range(0, len(options.scripts), options.at_once):
        compiled(options.scripts[at : at + options.at_once])
else:
    for name in options.scripts:
        with contextlib.chdir(options.folder / ALL[name].folder):
            began, result = time.monotonic(), doctored(ALL[name])
        print(f"{name}, in {time.monotonic() - began:.0f} s: {result}", flush=True)
