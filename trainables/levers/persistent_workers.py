"""Whether the loader's workers outlive an epoch."""

import weakref
from typing import Any

from torch.utils.data import DataLoader

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit
from scalesweep.trainables.levers import of_loader


def _state(dataset: Any) -> list[Any]:
    """As much as can be compared cheaply: its attributes, the start of its lists, and any dataset inside it."""
    found = []
    for name, value in getattr(dataset, "__dict__", {}).items():
        parts = _state(value) if name == "dataset" else list(map(id, value[:16])) if isinstance(value, list) else None
        found.append(value if isinstance(value, int | float | str) else (id(value), parts))
    return found


def apply(run: Run, value: bool) -> None:
    states: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def renew(loader: DataLoader[Any]) -> dict[str, Any]:
        """Workers have their own copy of the dataset, and would miss what the script changes between epochs."""
        before, states[loader] = states.get(loader), _state(loader.dataset)
        if before != states[loader]:
            loader._iterator = None
        return {}

    run.loaders.force("persistent_workers", value)
    run.loaders.on_iterate.insert(0, renew)


def observe(run: Run) -> bool | None:
    return of_loader(run, "persistent_workers")


def paste(run: Run, sites: Sites, value: bool) -> list[Edit]:
    return sites.in_loader(f"persistent_workers={value}")
