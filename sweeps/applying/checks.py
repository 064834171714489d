"""What both ways of applying a recipe check before the training, and say during and after it."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scalesweep.sweeps.config import values
from scalesweep.trainables.process import cards
from scalesweep.trainables.vocabulary.axes import AXES, ENV, label
from scalesweep.trainables.vocabulary.errors import InputError, suggest
from scalesweep.trainables.vocabulary.job import APPLY, Invalid, Job
from scalesweep.trainables.vocabulary.recipe import Recipe

OF_THE_LAUNCH = {"gpus": 1, "nodes": None, "accelerator": None, "strategy": None}  # the command's own business
_NOT_LEVERS = (*OF_THE_LAUNCH, "global_batch", "accumulate", "read_loss")
_STILL = "The guards still hold, but the gain may not."


def job_of(recipe: Recipe, file: str) -> Job:
    """It also sets the variables that were pinned."""
    for name, value in recipe.settings.items():
        if name not in AXES:
            raise InputError(f"{file}: settings.{name} is no axis. {suggest(name, AXES)}")
        (recipe.settings[name],) = values.of_axis(AXES[name], [value], f"{file}: settings.{name}")
    os.environ.update({name: value for name, value in variables(recipe).items() if value is not None})
    settings = {name: (recipe.pinned | recipe.settings).get(name) for name in AXES} | OF_THE_LAUNCH
    options: dict[str, Any] = {"kind": APPLY, "side_effects": True, "guarded": True, "trains_on": recipe.dataset}
    return Job(settings, recipe.device, str(Path.cwd()), **options)


def variables(recipe: Recipe) -> dict[str, str | None]:
    return {name.removeprefix(ENV): value for name, value in recipe.pinned.items() if name.startswith(ENV)}


def levers_of(job: Job) -> dict[str, Any]:
    return {axis: value for axis, value in job.applied().items() if axis not in _NOT_LEVERS}


def require_card(recipe: Recipe) -> None:
    try:
        has_card = recipe.device != "cuda" or cards.count()
    except Invalid as error:
        raise InputError(str(error)) from None
    if not has_card:
        raise InputError(
            f"The recipe was tuned on {recipe.card or 'a GPU'}, and no GPU is visible here. Check `nvidia-smi` and "
            "CUDA_VISIBLE_DEVICES, or run `tune` on this machine."
        )


def opening(recipe: Recipe, sources: Mapping[str, str] | None) -> Iterator[str]:
    """`sources` are the digests of the code that is about to run, if they are known."""
    yield f"applying {label(recipe.settings) or 'a recipe that changes nothing'}."
    if sources is not None and not set(sources.values()) >= set(recipe.sources.values()):
        changed = [name for name, digest in recipe.sources.items() if sources.get(name, digest) != digest]
        what = f"{', '.join(changed[:3])} changed since" if changed else f"`{recipe.command}`"
        yield f"the recipe was tuned for other code: {what}. {_STILL}"


def differences(recipe: Recipe, found: Mapping[str, str]) -> Iterator[str]:
    """Of the card and the versions that a training has found."""
    others = [f"{found['card']} in place of {recipe.card}"] if recipe.card and found["card"] != recipe.card else []
    others += [
        f"{name} {found[name]} in place of {own}"
        for name, own in recipe.versions.items()
        if found.get(name, own) != own
    ]
    if others:
        yield f"this run has {', '.join(others)}. {_STILL}"


def summary(levers: Mapping[str, Any], accounts: list[dict[str, Any]]) -> Iterator[str]:
    """Over all processes that trained."""
    steps, audits = (sum(each[name] for each in accounts) for name in ("steps", "audits"))
    acted = sum((Counter(each["acted"]) for each in accounts), Counter[str]())
    where = f" in {len(accounts)} processes" * (len(accounts) > 1)
    yield f"{steps:,} steps{where}" + (f", with {audits} checked against the script's own." if audits else ".")
    for axis, value in levers.items():
        reasons = dict.fromkeys(why for each in accounts for why in each["reasons"].get(axis, ()))
        share = f"acted in {acted[axis]:,} of them ({100 * acted[axis] // steps}%)" if acted[axis] else "did not act"
        idle = "" if acted[axis] else " It had nothing to change."
        yield f"{label({axis: value})} {share}." + (f" It stepped aside: {'; '.join(reasons)}." if reasons else idle)
