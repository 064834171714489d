"""Whether attention in training calls may run in cuDNN, which plans anew for each length that it has not seen."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.backends import cuda

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training.model import Call, Layer, Model, Order
from scalesweep.trainables.training.training import Training

_AXIS = "cudnn_attention"


def install(training: Training, on: bool, patches: Patches) -> None:
    @contextlib.contextmanager
    def switched() -> Iterator[None]:
        before = cuda.cudnn_sdp_enabled()
        cuda.enable_cudnn_sdp(on)
        try:
            yield
        finally:
            cuda.enable_cudnn_sdp(before)

    note_acting = training.steps.surround(patches, switched)

    def call(model: Model, inner: Call, *arguments: Any) -> Any:
        note_acting()
        model.tally.acting.add(_AXIS)
        with switched():
            return inner(*arguments)

    patches.enter_context(training.models.layered(Layer(_AXIS, Order.LAYOUT, call, backward=switched)))


LEVER = Lever(Stage.MODEL, Promise.ROUNDING, install)
