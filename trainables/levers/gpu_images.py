"""Has the card decode, crop, resize, flip and recolour JPEG files, as the script's own code in its workers asks.

Evaluation keeps Pillow's pixels: a loader that does not shuffle is left alone, and another from its first use for that.
"""

import sys
import weakref
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage
from scalesweep.trainables.training.training import Training

_PATIENCE = 4  # steps
_NOTHING = "no batch is made of JPEG files, in a shuffling loader's workers, by the transforms that it knows alone"


def _suits(loader: DataLoader[Any]) -> bool:
    batched: Any = loader.batch_sampler
    if not isinstance(batched, BatchSampler):
        return False
    return not isinstance(batched.sampler, SequentialSampler) and getattr(batched.sampler, "shuffle", True)


def _install(training: Training, patches: Patches) -> None:
    from scalesweep.trainables.data import orders, rendering  # a script need have neither Pillow nor torchvision

    # By batch sampler, which a lever's copy of a loader shares with it.
    renderers: weakref.WeakKeyDictionary[Any, rendering.Renderer] = weakref.WeakKeyDictionary()
    starting: list[rendering.Renderer] = []  # a worker finds its loader's here
    takers: list[orders.Taker] = []  # and keeps its own here
    steps = 0

    @patches.around(_MultiProcessingDataLoaderIter, "__init__")
    def start(original: Function, iterator: Any, loader: DataLoader[Any]) -> None:
        with Patches() as meanwhile:
            if _suits(loader) and not training.loaders.holders:  # a cache must get Pillow's own
                known = renderers.get(loader.batch_sampler)
                if not known or known.limit != training.pixel_levels:
                    renderers[loader.batch_sampler] = known = rendering.Renderer(training)
                meanwhile.add(starting, known)
            original(iterator, loader)

    @patches.around(_MapDatasetFetcher, "fetch")
    def fetch(original: Function, fetcher: Any, indices: Any) -> Any:
        if starting and get_worker_info():
            renderer = starting.pop()
            takers.append(orders.Taker(renderer.is_on, renderer.post, training.is_verifying))
        batch = original(fetcher, indices)
        return takers[0].posted(batch) if takers else batch

    def after_step(_: bool) -> None:
        nonlocal steps
        if (steps := steps + 1) == _PATIENCE and not any(each.has_heard for each in renderers.values()):
            training.tally.aside(rendering.AXIS, _NOTHING)
        for each in renderers.values():
            if each.objection:  # which another thread may have made
                training.tally.aside(rendering.AXIS, each.objection)

    @patches.callback
    def stop() -> None:
        for each in renderers.values():
            each.stop()

    patches.add(training.steps.on_step, after_step)


def install(training: Training, on: bool, patches: Patches) -> None:
    if on:
        patches.after_import("torchvision")(lambda _: _install(training, patches))


LEVER = Lever(Stage.DATA, Promise.PIXELS, install, lambda _: False, lambda _: "torchvision" in sys.modules)
