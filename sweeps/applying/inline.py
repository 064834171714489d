"""`scalesweep.trainables.apply`: a recipe's levers, put in by the training's own process."""

import atexit
import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Any

from scalesweep.sweeps.applying import checks
from scalesweep.sweeps.config import target
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.process import boot
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.job import Job, RankSetup
from scalesweep.trainables.vocabulary.recipe import RECIPE, Recipe

_patches = Patches()  # of the latest call; a notebook's cell may be run again


def apply(path: str | os.PathLike[str], beside: Path) -> None:
    """A relative path is looked for in the working folder, and then `beside` the script."""
    places = [folder / Path(path).expanduser() for folder in (Path(), beside)]
    file = next((each for place in places for each in (place, place / RECIPE) if each.is_file()), None)
    if file is None:
        raise InputError(f"There is no recipe at {places[0].absolute()}. Copy {RECIPE} there from `tune`'s results.")
    recipe = Recipe.parse(file.read_bytes(), str(file))
    if RankSetup.VARIABLE in os.environ and (trial := RankSetup.inherited().job).guarded and not trial.adopts:
        return  # `tune` starts from the script as it is, and the `apply` command has a recipe of its own
    job = checks.job_of(recipe, str(file))
    checks.require_card(recipe)
    if RankSetup.VARIABLE in os.environ:
        boot.adopt(checks.levers_of(job))
        return
    _patches.close()
    if multiprocessing.current_process().name == "MainProcess":  # not again in each spawned worker
        _say(*checks.opening(recipe, target.digests(map(Path, recipe.sources), Path.cwd()) or None))
    _patches.after_import("torch")(lambda _: _begin(recipe, job))


def _say(*lines: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print("".join(f"scalesweep: {line}\n" for line in lines), end="", file=sys.stderr, flush=True)


def _begin(recipe: Recipe, job: Job) -> None:
    if (applied := boot.apply(job, None, _patches)) is None:
        return
    said = 0  # steps

    def sum_up(*_: Any) -> None:
        nonlocal said
        if (account := applied.account()) and account["steps"] > said:
            said = account["steps"]
            _say(*checks.summary(checks.levers_of(job), [account]))

    def first_step() -> None:
        _say(*checks.differences(recipe, applied.surroundings))
        atexit.register(sum_up)
        multiprocessing.util.Finalize(None, sum_up, exitpriority=0)  # a rank that is a fork runs no `atexit`

    applied.training.steps.after(1, first_step)
    _patches.callback(sum_up)
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        shell.events.register("post_run_cell", sum_up)
