"""What `tune` stores beside its trials: the recipe, and the loss curves that verified it."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.schema import FORMAT_VERSION, LOSSES_SCHEMA, Row
from scalesweep.analysis.record.store import Store
from scalesweep.vocabulary.errors import InputError

RECIPE, LOSSES = "recipe.json", "losses.parquet"
AS_IT_IS = "as it is"  # the settings of the script's own curves


@dataclass
class Recipe:
    """docs/tune.md says what each key holds."""

    device: str
    point: str
    settings: dict[str, Any] = field(default_factory=dict)
    pinned: dict[str, Any] = field(default_factory=dict)
    gain: float = 1
    gain_low: float = 1
    gain_high: float = 1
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
    cautions: list[str] = field(default_factory=list)
    edits: list[dict[str, Any]] = field(default_factory=list)  # only recipes of version 0.1 have any
    dataset: str | None = None
    command: str | None = None
    sources: dict[str, str] = field(default_factory=dict)
    card: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    launch: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT_VERSION

    def save(self, folder: Folder) -> None:
        folder.write(RECIPE, json.dumps(asdict(self), indent=2, allow_nan=False).encode() + b"\n")

    @classmethod
    def load(cls, folder: Folder, name: str = RECIPE) -> "Recipe":
        try:
            if not folder.has(name):
                raise InputError(f"{folder} holds no {name}. Give the folder that `scalesweep tune` wrote.")
            saved = json.loads(folder.read(name))
            if saved["format"] > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer scalesweep. Upgrade to open it.")
            recipe = cls(**{key.name: saved[key.name] for key in fields(cls) if key.name in saved})
            recipe.settings, recipe.pinned = {**recipe.settings}, {**recipe.pinned}
            recipe.sources, recipe.versions, recipe.launch = {**recipe.sources}, {**recipe.versions}, {**recipe.launch}
        except InputError:
            raise
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{folder}/{name} cannot be read: {error!r}. Fix it, or run `tune` again.") from None
        return recipe


def losses(folder: Folder) -> pd.DataFrame:
    if not folder.has(LOSSES):
        return LOSSES_SCHEMA.empty_table().to_pandas()
    with folder.reading(LOSSES, "Delete it, and run `tune` again."):
        return pq.read_table(pa.BufferReader(folder.read(LOSSES))).to_pandas()


def add_losses(store: Store, row: Row, settings: str, curve: list[float]) -> None:
    names = {"trial": row["trial"], "point": row["point"], "settings": settings, "seed": row["repeat"]}
    new, old = pd.DataFrame(names | {"step": range(len(curve)), "loss": curve}), losses(store.folder)
    tables = [pa.table(part.to_dict("list"), LOSSES_SCHEMA) for part in (old[old["trial"] != row["trial"]], new)]
    store.write(LOSSES, pa.concat_tables(tables))
