"""`scalesweep apply`: runs the user's command with a recipe's levers in place, and says what they did."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.recipes import load_recipe
from scalesweep.sweeps.applying import checks
from scalesweep.sweeps.cli.terminal import say
from scalesweep.sweeps.config import command, launchers, target
from scalesweep.trainables.process.foreground import Foreground
from scalesweep.trainables.vocabulary.axes import AXES, BATCH_AXES, PARAM
from scalesweep.trainables.vocabulary.errors import InputError, SweepError
from scalesweep.trainables.vocabulary.job import TERMINAL, WRAPPED, Job, NodeShare, RankSetup
from scalesweep.trainables.vocabulary.recipe import RECIPE, Recipe

_SHUT_OUT = (
    "No training step was seen, so the recipe was not applied. Levers enter through PYTHONPATH: let the command's "
    "launcher add to that variable, not replace it, and do not start Python with -I, -E or -S."
)


def apply(results: str, words: list[str], address: str | None = None) -> NoReturn:
    is_file = results.endswith(".json") or Path(results).expanduser().is_file()
    place, file = os.path.split(results) if is_file else (results, RECIPE)
    recipe = load_recipe(folder := Folder(place), file)
    job = _with_command(recipe, checks.job_of(recipe, f"{folder}/{file}"), words)
    job = _as_tuned(recipe, job) if address else job
    _require_reachable(job)
    if not address:
        checks.require_card(recipe)
    _say(*checks.opening(recipe, _sources(job) if recipe.sources else None))
    with _on_cluster(address, recipe, job) if address else _here(job) as training:
        is_compared = False
        while (status := training.wait(1)) is None or not is_compared:
            if not is_compared and ((accounts := training.accounts()) or status is not None):
                is_compared = True
                _say(*checks.differences(recipe, accounts[0]["on"]) if accounts else ())
        accounts = training.accounts()
    levers = checks.levers_of(job)
    _say(*checks.summary(levers, accounts) if accounts else ())
    if levers and not accounts and not status:
        if not _is_python(job):
            raise SweepError(_SHUT_OUT)
        _say("no training step was seen, so no lever acted.")
    if status < 0:  # it ends as the training did
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _say(*lines: str) -> None:
    for line in lines:
        say(f"scalesweep: {line}", error=True)


@contextlib.contextmanager
def _here(job: Job) -> Iterator[Foreground]:
    with tempfile.TemporaryDirectory(prefix="scalesweep-", ignore_cleanup_errors=True) as mailbox:
        yield Foreground(RankSetup(job, NodeShare(), 0, mailbox))


def _on_cluster(address: str, recipe: Recipe, job: Job) -> contextlib.AbstractContextManager[Any]:
    from scalesweep.sweeps.ray import shipping, training

    sources = command.sources_of(list(job.command), Path.cwd())
    code = shipping.gather(target.Target("", Path.cwd(), sources, command=job.command), travels=True)
    return training.started(address, job, code, recipe.launch.get("avoid_hosts") or (), _say)


def _as_tuned(recipe: Recipe, job: Job) -> Job:
    """On a cluster its ranks are started for it, as a trial's are. An early recipe knows only what was pinned."""
    tuned = {
        name: recipe.launch.get(name) or recipe.pinned.get(name, usual) for name, usual in checks.OF_THE_LAUNCH.items()
    }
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
    settings, variables = {**job.settings, **tuned}, checks.variables(recipe)
    return replace(job, settings=settings, command=tuple(launch.words), modes=tuple(modes), variables=variables)


def _with_command(recipe: Recipe, job: Job, words: list[str]) -> Job:
    settings, names = dict.fromkeys(AXES) | recipe.pinned | recipe.settings, command.placeholders(words)
    for name in names:
        if settings.get(name, settings.get(PARAM + name)) is None:
            raise InputError(f"The recipe has no value for {{{name}}}. Write the value in the command.")
    passed = (*names, *BATCH_AXES) if set(names) & set(BATCH_AXES) else tuple(names)
    return replace(job, command=command.fill(words, settings), passed=passed)


def _is_python(job: Job) -> bool:
    return Path(job.command[0]).name.startswith("python") or job.command[0].endswith(".ipynb")


def _require_reachable(job: Job) -> None:
    command.require_program(job.command[0], Path.cwd())
    for word in job.command[1:] if _is_python(job) else ():
        if not word.startswith("-") or word in ("-m", "-c"):
            break
        if word[1:].isalpha() and word[1] not in "WX" and set(word) & set("IES"):
            raise InputError(f"Under `python {word}` no lever can enter the training. Leave {word} out.")


def _sources(job: Job) -> dict[str, str] | None:
    try:
        return target.digests(command.sources_of(list(job.command), Path.cwd()), Path.cwd())
    except InputError:  # Python will say it better
        return None
