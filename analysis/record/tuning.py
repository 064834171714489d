"""What `tune` stores beside its trials: the recipe, and the loss curves that verified it."""

import json
from dataclasses import asdict

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.schema import LOSSES_SCHEMA, Row
from scalesweep.analysis.record.store import Store
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.recipe import RECIPE, Recipe

LOSSES = "losses.parquet"
AS_IT_IS = "as it is"  # the settings of the script's own curves


def save_recipe(folder: Folder, recipe: Recipe) -> None:
    folder.write(RECIPE, json.dumps(asdict(recipe), indent=2, allow_nan=False).encode() + b"\n")


def load_recipe(folder: Folder, name: str = RECIPE) -> Recipe:
    with folder.reading(name, "Fix it, or run `tune` again."):
        if not folder.has(name):
            raise InputError(f"{folder} holds no {name}. Give the folder that `scalesweep tune` wrote.")
        return Recipe.parse(folder.read(name), f"{folder}/{name}")


def losses(folder: Folder) -> pd.DataFrame:
    if not folder.has(LOSSES):
        return LOSSES_SCHEMA.empty_table().to_pandas()
    with folder.reading(LOSSES, "Delete it, and run `tune` again."):
        return pq.read_table(pa.BufferReader(folder.read(LOSSES))).to_pandas()


def add_losses(store: Store, row: Row, settings: str, seed: int, curve: list[float]) -> None:
    names = {"trial": row["trial"], "point": row["point"], "settings": settings, "seed": seed}
    new, old = pd.DataFrame(names | {"step": range(len(curve)), "loss": curve}), losses(store.folder)
    tables = [pa.table(part.to_dict("list"), LOSSES_SCHEMA) for part in (old[old["trial"] != row["trial"]], new)]
    store.write(LOSSES, pa.concat_tables(tables))
