"""`scalesweep apply`: runs the user's command with a recipe's levers in place, and says what they did."""

import contextlib
import os
import signal
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.tuning import RECIPE, Recipe
from scalesweep.sweeps.cli.terminal import say
from scalesweep.sweeps.config import command, launchers, target, values
from scalesweep.trainables.job import APPLY, TERMINAL, WRAPPED, Brief, Invalid, Job, Seat
from scalesweep.trainables.process import cards
from scalesweep.trainables.process.foreground import Foreground
from scalesweep.vocabulary.axes import AXES, BATCH_AXES, ENV, PARAM, label
from scalesweep.vocabulary.errors import InputError, SweepError, suggest

_OF_THE_LAUNCH = {"gpus": 1, "nodes": None, "accelerator": None, "strategy": None}  # the command's own business
_NOT_LEVERS = (*_OF_THE_LAUNCH, "global_batch", "accumulate", "read_loss")
_SHUT_OUT = (
    "No training step was seen, so the recipe was not applied. Levers enter through PYTHONPATH: let the command's "
    "launcher add to that variable, not replace it, and do not start Python with -I, -E or -S."
)


def apply(results: str, words: list[str], address: str | None = None) -> NoReturn:
    recipe = _load(results)
    job = _job(recipe, words)
    job = _as_tuned(recipe, job) if address else job
    _require_reachable(recipe, job, needs_card=not address)
    _say(f"applying {label(recipe.settings) or 'a recipe that changes nothing'}.")
    if changed := _changed_sources(recipe, job):
        _say(f"the recipe was tuned for other code: {changed}. The guards still hold, but the gain may not.")
    with _on_cluster(address, recipe, job) if address else _here(job) as training:
        is_compared = False
        while (status := training.wait(1)) is None or not is_compared:
            if not is_compared and ((accounts := training.accounts()) or status is not None):
                is_compared = True
                if differences := accounts and ", ".join(_differences(recipe, accounts[0]["on"])):
                    _say(f"this run has {differences}. The guards still hold, but the gain may not.")
        accounts = training.accounts()
    levers = {axis: value for axis, value in job.applied().items() if axis not in _NOT_LEVERS}
    for line in _summary(levers, accounts) if accounts else ():
        _say(line)
    if levers and not accounts and not status:
        if not _is_python(job):
            raise SweepError(_SHUT_OUT)
        _say("no training step was seen, so no lever acted.")
    if status < 0:  # it ends as the training did
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _say(text: str) -> None:
    say(f"scalesweep: {text}", error=True)


@contextlib.contextmanager
def _here(job: Job) -> Iterator[Foreground]:
    with tempfile.TemporaryDirectory(prefix="scalesweep-", ignore_cleanup_errors=True) as mailbox:
        yield Foreground(Brief(job, Seat(), 0, mailbox))


def _on_cluster(address: str, recipe: Recipe, job: Job) -> contextlib.AbstractContextManager[Any]:
    from scalesweep.sweeps.ray import shipping, training

    sources = command.sources_of(list(job.command), Path.cwd())
    code = shipping.gather(target.Target("", Path.cwd(), sources, command=job.command), travels=True)
    return training.started(address, job, code, recipe.launch.get("avoid_hosts") or (), _say)


def _as_tuned(recipe: Recipe, job: Job) -> Job:
    """On a cluster its ranks are started for it, as a trial's are. An early recipe knows only what was pinned."""
    tuned = {name: recipe.launch.get(name) or recipe.pinned.get(name, usual) for name, usual in _OF_THE_LAUNCH.items()}
    launch = launchers.read(list(job.command), has_gpus=False)
    if launch.gpus not in (None, tuned["gpus"]):
        raise InputError(
            f"The command starts {launch.gpus} ranks, and the recipe was tuned for {tuned['gpus']}. Write that count, "
            "or leave it out."
        )
    modes = {*launch.modes, *(recipe.launch.get("modes") or "").split(",")} - {"", TERMINAL}
    if WRAPPED in modes:
        raise InputError(
            "The script is one process, which only trials wrap in DDP. Give it DDP of its own, or tune it with gpus: 1."
        )
    variables = {name.removeprefix(ENV): value for name, value in recipe.pinned.items() if name.startswith(ENV)}
    settings = {**job.settings, **tuned}
    return replace(job, settings=settings, command=tuple(launch.words), modes=tuple(modes), variables=variables)


def _load(results: str) -> Recipe:
    is_file = results.endswith(".json") or Path(results).expanduser().is_file()
    place, file = os.path.split(results) if is_file else (results, RECIPE)
    recipe = Recipe.load(folder := Folder(place), file)
    for name, value in recipe.settings.items():
        if name not in AXES:
            raise InputError(f"{folder}/{file}: settings.{name} is no axis. {suggest(name, AXES)}")
        (recipe.settings[name],) = values.of_axis(AXES[name], [value], f"{folder}/{file}: settings.{name}")
    return recipe


def _job(recipe: Recipe, words: list[str]) -> Job:
    settings = dict.fromkeys(AXES) | recipe.pinned | recipe.settings
    names = command.placeholders(words)
    for name in names:
        if settings.get(name, settings.get(PARAM + name)) is None:
            raise InputError(f"The recipe has no value for {{{name}}}. Write the value in the command.")
    for name, value in settings.items():
        if name.startswith(ENV) and value is not None:
            os.environ[name.removeprefix(ENV)] = value
    return Job(
        {name: settings[name] for name in AXES} | _OF_THE_LAUNCH,
        recipe.device,
        str(Path.cwd()),
        command=command.fill(words, settings),
        passed=(*names, *BATCH_AXES) if set(names) & set(BATCH_AXES) else tuple(names),
        kind=APPLY,
        side_effects=True,
        guarded=True,
        trains_on=recipe.dataset,
    )


def _is_python(job: Job) -> bool:
    return Path(job.command[0]).name.startswith("python") or job.command[0].endswith(".ipynb")


def _require_reachable(recipe: Recipe, job: Job, needs_card: bool) -> None:
    command.require_program(job.command[0], Path.cwd())
    for word in job.command[1:] if _is_python(job) else ():
        if not word.startswith("-") or word in ("-m", "-c"):
            break
        if word[1:].isalpha() and word[1] not in "WX" and set(word) & set("IES"):
            raise InputError(f"Under `python {word}` no lever can enter the training. Leave {word} out.")
    try:
        has_card = not needs_card or recipe.device != "cuda" or cards.count()
    except Invalid as error:
        raise InputError(str(error)) from None
    if not has_card:
        raise InputError(
            f"The recipe was tuned on {recipe.card or 'a GPU'}, and no GPU is visible here. Check `nvidia-smi` and "
            "CUDA_VISIBLE_DEVICES, or run `tune` on this machine."
        )


def _changed_sources(recipe: Recipe, job: Job) -> str | None:
    if not recipe.sources:
        return None
    try:
        now = target.digests(command.sources_of(list(job.command), Path.cwd()), Path.cwd())
    except InputError:  # Python will say it better
        return None
    if set(now.values()) >= set(recipe.sources.values()):
        return None
    changed = [name for name, digest in recipe.sources.items() if now.get(name, digest) != digest]
    return f"{', '.join(changed[:3])} changed since" if changed else f"`{recipe.command}`"


def _differences(recipe: Recipe, found: dict[str, str]) -> Iterator[str]:
    if recipe.card and found["card"] != recipe.card:
        yield f"{found['card']} in place of {recipe.card}"
    for name, version in recipe.versions.items():
        if found.get(name, version) != version:
            yield f"{name} {found[name]} in place of {version}"


def _summary(levers: dict[str, Any], accounts: list[dict[str, Any]]) -> Iterator[str]:
    """Over all processes that trained."""
    steps, acted = (
        sum(each["steps"] for each in accounts),
        sum((Counter(each["acted"]) for each in accounts), Counter()),
    )
    audits, where = sum(each["audits"] for each in accounts), f" in {len(accounts)} processes" * (len(accounts) > 1)
    yield f"{steps:,} steps{where}" + (f", with {audits} checked against the script's own." if audits else ".")
    for axis, value in levers.items():
        reasons = dict.fromkeys(why for each in accounts for why in each["reasons"].get(axis, ()))
        share = f"acted in {acted[axis]:,} of them ({100 * acted[axis] // steps}%)" if acted[axis] else "did not act"
        why = (
            f" It stepped aside: {'; '.join(reasons)}."
            if reasons
            else ""
            if acted[axis]
            else " It had nothing to change."
        )
        yield f"{label({axis: value})} {share}.{why}"
