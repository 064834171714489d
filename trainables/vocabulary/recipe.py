"""What `tune` found. A script that applies it reads this too, so it needs no table library."""

import json
from dataclasses import dataclass, field, fields
from typing import Any

from scalesweep.trainables.vocabulary.errors import InputError

RECIPE, PATCH = "recipe.json", "recipe.patch"
FORMAT_VERSION = 1  # of all stored results
# Of a tensor's norm, since a halved gradient is off by 0.5. An audit passes more only where it can compare only norms.
MOST_STEP_ERROR = 0.45


@dataclass
class Recipe:
    """docs/reference/tune.md says what each key holds."""

    device: str
    point: str
    settings: dict[str, Any] = field(default_factory=dict)
    pinned: dict[str, Any] = field(default_factory=dict)
    gain: float = 1
    gain_low: float = 1
    gain_high: float = 1
    step_gain: float | None = None
    epoch_s_before: float | None = None
    epoch_s: float | None = None
    run_s_before: float | None = None
    run_s: float | None = None
    pairs: int = 0
    samples_per_s_before: float | None = None
    samples_per_s: float | None = None
    levers: list[dict[str, Any]] = field(default_factory=list)
    rejected: list[dict[str, Any]] = field(default_factory=list)
    untried: list[dict[str, Any]] = field(default_factory=list)
    budget_needed_s: float | None = None
    startup_added_s: float | None = None
    first_startup_added_s: float | None = None
    payback_steps: int | None = None
    patch: dict[str, Any] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    edits: list[dict[str, Any]] = field(default_factory=list)  # only recipes of version 0.1 have any
    dataset: str | None = None
    command: str | None = None
    sources: dict[str, str] = field(default_factory=dict)
    card: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    launch: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT_VERSION

    @classmethod
    def parse(cls, content: bytes, name: str) -> "Recipe":
        try:
            saved = json.loads(content)
            if saved["format"] > FORMAT_VERSION:
                raise InputError(f"{name} was written by a newer scalesweep. Upgrade to open it.")
            recipe = cls(**{key.name: saved[key.name] for key in fields(cls) if key.name in saved})
            recipe.settings, recipe.pinned = {**recipe.settings}, {**recipe.pinned}
            recipe.sources, recipe.versions, recipe.launch = {**recipe.sources}, {**recipe.versions}, {**recipe.launch}
        except InputError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{name} cannot be read: {error!r}. Fix it, or run `tune` again.") from None
        return recipe
