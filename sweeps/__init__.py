"""Sweep files, the grid, Ray Tune, MLflow and the command line."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from scalesweep.vocabulary.errors import InputError, SweepError

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["InputError", "SweepError", "run"]


def run(
    sweep: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    address: str | None = None,
    mlflow: str | None = None,
) -> "pd.DataFrame":
    """Runs what is missing of a sweep, and returns its summary. The arguments are those of `scalesweep run`.

    Args:
        sweep: a file, a shipped study's name, or a sweep file's content as a dict.
        overrides: values by dotted key, as with `--set`.

    Raises:
        InputError: the input is wrong. Failed trials are rows, not errors.
        SweepError: the sweep could not go on; finished trials are kept.
    """
    from scalesweep.sweeps.config import spec

    loaded = spec.load(sweep, overrides or {})

    from scalesweep.sweeps.runner import execute

    return execute(loaded, out, device, address, mlflow).summary
