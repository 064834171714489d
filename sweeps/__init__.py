"""Sweep files, the grid, Ray Tune, MLflow and the command line."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from scalesweep.trainables.vocabulary.errors import InputError, SweepError

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["InputError", "SweepError", "run", "tune"]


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


def tune(
    sweep: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    budget: str | float | None = None,
    allow: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    address: str | None = None,
    mlflow: str | None = None,
) -> dict[str, Any]:
    """Makes a training faster, and returns the content of recipe.json. The arguments are those of `scalesweep tune`.

    Args:
        sweep: as for `run`. For a script: `{"command": "python train.py"}`.
        budget: seconds, or text such as "5m".

    Raises:
        InputError: the input is wrong. A lever that fails is a rejection, not an error.
        SweepError: the training itself gave no rate, or the sweep could not go on.
    """
    from scalesweep.sweeps.config import freedom, spec

    options = {"allow": allow, "budget_seconds": None if budget is None else freedom.seconds(budget)}
    loaded = spec.load(sweep, {**(overrides or {}), **{key: value for key, value in options.items() if value}})
    loaded = freedom.for_tuning(loaded)

    from scalesweep.sweeps.runner import execute

    result = execute(loaded, out, device, address, mlflow)
    if result.recipe is None:
        errors = result.summary.loc[result.summary["point"] == loaded.points[0].id, "error"]
        raise SweepError(f"The training gave no rate to improve on: {errors.iloc[0]}")
    return dataclasses.asdict(result.recipe)
