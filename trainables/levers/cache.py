"""Serves a loader's own batches, in its own order, from a copy of a dataset that always gives the same samples."""

import functools

from scalesweep.trainables.data import cache
from scalesweep.trainables.levers.lever import Lever, Promise, Stage

LEVER = Lever(Stage.DATA, Promise.SAME, functools.partial(cache.install, "cache"))
