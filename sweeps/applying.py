"""`scalesweep apply`: becomes the user's command, with a recipe's levers in place and nothing watching."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.tuning import RECIPE, Recipe
from scalesweep.sweeps.config import command, values
from scalesweep.trainables.job import APPLY, Brief, Invalid, Job, Seat
from scalesweep.trainables.process.command import execute
from scalesweep.vocabulary.axes import AXES, BATCH_AXES, ENV, PARAM, label
from scalesweep.vocabulary.errors import InputError, suggest

_OF_THE_LAUNCH = {"gpus": 1, "nodes": None, "accelerator": None, "strategy": None}  # the command's own business


def apply(results: str, words: list[str]) -> NoReturn:
    recipe = Recipe.load(folder := Folder(results))
    for name, value in recipe.settings.items():
        if name not in AXES:
            raise InputError(f"{folder}/{RECIPE}: settings.{name} is no axis. {suggest(name, AXES)}")
        (recipe.settings[name],) = values.of_axis(AXES[name], [value], f"{folder}/{RECIPE}: settings.{name}")
    settings = dict.fromkeys(AXES) | recipe.pinned | recipe.settings
    names = command.placeholders(words)
    for name in names:
        if settings.get(name, settings.get(PARAM + name)) is None:
            raise InputError(f"The recipe has no value for {{{name}}}. Write the value in the command.")
    for name, value in settings.items():
        if name.startswith(ENV) and value is not None:
            os.environ[name.removeprefix(ENV)] = value
    job = Job(
        {name: settings[name] for name in AXES} | _OF_THE_LAUNCH,
        recipe.device,
        str(Path.cwd()),
        command=command.fill(words, settings),
        passed=(*names, *BATCH_AXES) if set(names) & set(BATCH_AXES) else tuple(names),
        kind=APPLY,
        side_effects=True,
        trains_on=recipe.dataset,
    )
    print(f"scalesweep: applying {label(recipe.settings) or 'a recipe that changes nothing'}.", file=sys.stderr)
    try:
        execute(Brief(job, Seat(), 0, ""))
    except Invalid as error:
        raise InputError(str(error)) from None
