"""One trial: build the workload, step it, time it."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scalesweep.trainables.workloads.workload import Workload

if TYPE_CHECKING:
    from scalesweep.trainables.data.resident import ResidentDataset

__all__ = ["ResidentDataset", "Workload", "apply"]


def apply(path: str | os.PathLike[str]) -> None:
    """Trains with a recipe, as `scalesweep apply` does. Call it at the top of a script or a notebook.

    Args:
        path: a recipe.json, or the folder that holds it.

    Raises:
        InputError: the recipe cannot be read, or needs a GPU that is not there.
    """
    from scalesweep.sweeps.applying import inline

    inline.apply(path, Path(sys._getframe(1).f_code.co_filename).parent)


def __getattr__(name: str) -> Any:
    # The driver imports this package and must not pay for torch.
    if name == "ResidentDataset":
        from scalesweep.trainables.data.resident import ResidentDataset

        return ResidentDataset
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
