"""One trial: build the workload, step it, time it."""

from typing import TYPE_CHECKING, Any

from scalesweep.trainables.workload import Workload

if TYPE_CHECKING:
    from scalesweep.trainables.data.resident import ResidentDataset

__all__ = ["ResidentDataset", "Workload"]


def __getattr__(name: str) -> Any:
    # The driver imports this package and must not pay for torch.
    if name == "ResidentDataset":
        from scalesweep.trainables.data.resident import ResidentDataset

        return ResidentDataset
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
