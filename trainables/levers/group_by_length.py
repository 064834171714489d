"""Deals the samples of several batches out again by length, so that less of each batch is padding."""

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Lever, Promise, Stage, standing
from scalesweep.trainables.training.training import Training

_POOL = 50  # batches, as in the Hugging Face Trainer's option of this name


def _length(sample: Any) -> int:
    members = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple) else [sample]
    sized = [each for each in members if isinstance(each, str | list) or len(getattr(each, "shape", ()))]
    return max(map(len, sized), default=0)


class _ByLength:
    def __init__(self, batches: Any, dataset: Any) -> None:
        self._batches, self._dataset = batches, dataset
        self._lengths: dict[Any, int] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        source = iter(self._batches)
        while pool := list(itertools.islice(source, _POOL)):
            indices = list(itertools.chain(*pool))
            self._lengths |= {at: _length(self._dataset[at]) for at in indices if at not in self._lengths}
            ordered = iter(sorted(indices, key=self._lengths.__getitem__))
            dealt = [list(itertools.islice(ordered, len(batch))) for batch in pool]
            yield from random.Random(repr(indices)).sample(dealt, len(dealt))


def install(training: Training, on: bool, patches: Patches) -> None:
    samplers: list[_ByLength] = []

    def regroup(loader: DataLoader[Any]) -> dict[str, Any]:
        """Only what is first read before the training, and only with gradients: validation may rely on its order."""
        if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset) or not torch.is_grad_enabled():
            return {}
        if not training.steps.has_begun and not any(each._dataset is loader.dataset for each in samplers):
            samplers.append(_ByLength(None, loader.dataset))
            standing(training, "group_by_length", patches)
        for sampler in samplers:
            if sampler._dataset is loader.dataset:
                sampler._batches = loader.batch_sampler
                return {"batch_sampler": sampler}
        return {}

    if on:
        patches.add(training.loaders.on_iterate, regroup)


LEVER = Lever(Stage.DATA, Promise.ALLOWED, install)
