"""Takes a TensorDataset's batch with one indexing of each tensor, instead of row by row."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from scalesweep.trainables.attach.patching import Function, around
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit

_PASTE = "LOADER = torch.utils.data.DataLoader(LOADER.dataset, batch_size=None, sampler=LOADER.batch_sampler)"


def _suits(dataset: Any, collate: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and collate is default_collate


def apply(run: Run, on: bool) -> None:
    def fetch(original: Function, fetcher: Any, indices: Any) -> Any:
        dataset: Any = fetcher.dataset
        if not (fetcher.auto_collation and _suits(dataset, fetcher.collate_fn)):
            return original(fetcher, indices)
        while type(dataset) is Subset:
            indices = [dataset.indices[index] for index in indices]
            dataset = dataset.dataset
        return [rows.contiguous() for rows in dataset[torch.as_tensor(indices)]]

    if on:
        around(_MapDatasetFetcher, "fetch")(fetch)


def observe(run: Run) -> bool | None:
    loader = run.passes.loader()
    if loader is None or loader.batch_sampler is None or not _suits(loader.dataset, loader.collate_fn):
        return None
    return bool(run.job.asked("batched_fetch"))


def suspect(run: Run, figures: dict[str, Any]) -> bool:
    return observe(run) is False and figures.get("workers") == 0 and figures["wait_ms"] > 0.1 * figures["step_ms"]


@contextlib.contextmanager
def relieved(run: Run) -> Iterator[None]:
    plain = _MapDatasetFetcher.fetch
    apply(run, True)
    yield
    _MapDatasetFetcher.fetch = plain  # type: ignore[method-assign]


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    return sites.after_loader(_PASTE)
