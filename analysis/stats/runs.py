"""From a step to the whole run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

PAUSES = {"validation_ms": "validation", "checkpoint_ms": "checkpoints", "between_epochs_ms": "other occasional work"}


@dataclass(frozen=True)
class Length:
    """As the user gave it. With neither, the script's own counts."""

    epochs: float | None = None
    steps: int | None = None

    def steps_of(self, points: Any) -> Any:
        """This and the functions below take a frame or a row. What is not known is NaN."""
        if self.epochs:
            return self.epochs * epoch_steps(points)
        return self.steps + 0 * _figure(points, "step_ms") if self.steps else _figure(points, "run_steps")

    def source(self, point: Any) -> str:
        return "--epochs" if self.epochs else "--steps" if self.steps else str(point["length_source"])


def _figure(points: Any, name: str) -> Any:
    return np.array(points.get(name), float)


def epoch_steps(points: Any) -> Any:
    return _figure(points, "epoch_samples") * _figure(points, "steps_per_s") / _figure(points, "samples_per_s")


def pauses_ms(points: Any) -> Any:
    return sum(np.nan_to_num(_figure(points, name)) for name in PAUSES)


def trial_start_s(points: Any) -> Any:
    return np.nan_to_num(_figure(points, "import_s")) + np.nan_to_num(_figure(points, "startup_s"))


def preparing_s(points: Any) -> Any:
    """The part of a real start that levers can change."""
    return np.nan_to_num(_figure(points, "startup_s")) + np.nan_to_num(_figure(points, "bytecode_s"))


def start_s(points: Any) -> Any:
    return np.nan_to_num(_figure(points, "import_s")) + preparing_s(points)


def seconds(points: Any, length: Length) -> Any:
    return start_s(points) + length.steps_of(points) * (_figure(points, "step_ms") + pauses_ms(points)) / 1000
