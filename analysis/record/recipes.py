"""The recipe in a results folder. `apply` reads it before each training, so this imports no pandas."""

import json
from dataclasses import asdict

from scalesweep.analysis.record.folder import Folder
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.recipe import RECIPE, Recipe


def save_recipe(folder: Folder, recipe: Recipe) -> None:
    folder.write(RECIPE, json.dumps(asdict(recipe), indent=2, allow_nan=False).encode() + b"\n")


def load_recipe(folder: Folder, name: str = RECIPE) -> Recipe:
    with folder.reading(name, "Fix it, or run `tune` again."):
        if not folder.has(name):
            raise InputError(f"{folder} holds no {name}. Give the folder that `scalesweep tune` wrote.")
        return Recipe.parse(folder.read(name), f"{folder}/{name}")
