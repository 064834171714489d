"""The size of the buckets in which DDP exchanges gradients."""

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training.training import Training

_DEFAULT = 25  # DDP's


def install(training: Training, size: int, patches: Patches) -> None:
    training.wrappers.change(patches, lambda module, options: {"bucket_cap_mb": size})
    patches.add(training.wrappers.on_call, lambda wrapper: training.tally.acting.add("bucket_mib"))


def observe(training: Training) -> int | None:
    return next((round(own.get("bucket_cap_mb") or _DEFAULT) for own in training.wrappers.own.values()), None)


LEVER = Lever(Stage.EXCHANGE, Promise.ROUNDING, install, observe)
