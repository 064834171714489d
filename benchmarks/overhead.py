"""What does watching cost a 2.5 ms step? python benchmarks/overhead.py [TURNS]

The watcher takes the script's unwatched turns for slow steps. It then marks and judges more often than it would, so
the figure errs on the high side.
"""

import re
import sys
from pathlib import Path

import numpy as np
from scipy import stats

from scalesweep.trainables.process import cards
from scalesweep.trainables.process.node import Node
from scalesweep.trainables.process.trial import run_trial
from scalesweep.trainables.vocabulary.axes import AXES
from scalesweep.trainables.vocabulary.job import Job, Measure, NodeShare

GPU, FOLDER = bool(cards.count()), Path(__file__).absolute().with_name("scripts")
command = "python", "short_step.py", (*sys.argv[1:], "250")[0]
settings = dict.fromkeys(AXES) | {"gpus": 1}
job = Job(settings, "cuda" if GPU else "cpu", str(FOLDER), command=command, measure=Measure(1e6, 1e6))
log = run_trial(job, [Node()], [NodeShare(cards=("0",) * GPU)]).log
plain, watched = np.array(re.findall(r"^pair (\S+) (\S+)", log, re.M), float).T
added = (watched - plain) / plain.mean()
low, high = stats.ttest_1samp(added, 0).confidence_interval()
print(f"watching adds {added.mean():.2%} (95%: {low:.2%} to {high:.2%}) to a {1000 * plain.mean():.2f} ms step")
print(f"in the median turn, {np.median(added):.2%}")
