"""One of two ranks, which runs each given training as it is and then with its levers, and prints what came of both."""

import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from support.applying import run

device, meeting, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.set_num_threads(1)
dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{meeting}", timedelta(seconds=120), 2, rank)
for name, (code, settings) in json.load(sys.stdin).items():
    plain, levered = run(code, None, device), run(code, settings, device)
    shares, reasons = (
        {axis: levered.share(axis) for axis in (*settings, *levered.training.tally.steps)},
        levered.training.tally.reasons,
    )
    found = {"plain": plain.result, "levered": levered.result, "shares": shares, "why": str(reasons)}
    print(json.dumps([name, found]), flush=True)
