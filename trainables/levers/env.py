"""Environment variables. The rank starts with them, since many are read only once."""

import os

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.job import Unsupported


def observe(run: Run) -> None:
    for name, value in run.job.variables.items():
        if os.environ.get(name) != value:
            raise Unsupported(f"The training sets {name} itself, over the point's value. Remove that, or the axis.")
