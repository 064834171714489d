"""Deals the samples of several batches out again by length, so that less of each batch is padding."""

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit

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


def apply(run: Run, on: bool) -> None:
    samplers: list[_ByLength] = []

    def regroup(loader: DataLoader[Any]) -> dict[str, Any]:
        """Only what is first read before the training, since validation may rely on its order."""
        if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
            return {}
        if run.steps.first_backward is None:
            samplers.append(_ByLength(None, loader.dataset))
        for sampler in samplers:
            if sampler._dataset is loader.dataset:
                sampler._batches = loader.batch_sampler
                return {"batch_sampler": sampler}
        return {}

    def see() -> None:
        run.seen["group_by_length"] = isinstance(getattr(run.passes.loader(), "batch_sampler", None), _ByLength)

    if on:
        run.loaders.on_iterate.append(regroup)
        run.after_step[1].append(see)


def observe(run: Run) -> bool | None:
    """A script's own sampler may group its samples, unseen."""
    return run.seen.get("group_by_length", False) if run.job.asked("group_by_length") is not None else None


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    return sites.at_loader(
        f"# Use a batch_sampler that sorts each {_POOL} batches' samples by length, then shuffles them."
    )
