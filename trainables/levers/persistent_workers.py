"""Whether a loader's workers outlive an epoch."""

import functools

from scalesweep.trainables.data import workers
from scalesweep.trainables.levers.lever import Lever, Promise, Stage

LEVER = Lever(Stage.DATA, Promise.SAME, functools.partial(workers.install, "persistent_workers"))
