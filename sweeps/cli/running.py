"""The commands that start a training or a cluster's ranks."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from scalesweep.sweeps.cli import terminal
from scalesweep.sweeps.cli.options import (
    Address,
    Device,
    Epochs,
    InPlace,
    Mlflow,
    Out,
    Price,
    Set,
    SideEffects,
    Steps,
    Target,
    load_sweep,
    of_the_run,
)
from scalesweep.sweeps.config import freedom, spec
from scalesweep.trainables.process import bytecode
from scalesweep.trainables.vocabulary.errors import InputError


def tune(
    sweep: Target,
    out: Out = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 90s or 1h. Default: 5m.")] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="batch|length|order|compression|pixels", help="A change that alters what is learned."),
    ] = None,
    assignments: Set = None,
    device: Device = "auto",
    address: Address = None,
    mlflow: Mlflow = None,
    side_effects: SideEffects = False,
    in_place: InPlace = False,
    epochs: Epochs = None,
    steps: Steps = None,
    price: Price = None,
) -> None:
    """Make a training faster, verify its loss, and prove the gain."""
    seconds = None if budget is None else freedom.seconds(budget)
    loaded = load_sweep(
        sweep,
        assignments,
        of_the_run(epochs, steps, price),
        side_effects=side_effects,
        in_place=in_place,
        allow=allow,
        budget_seconds=seconds,
    )
    _execute(freedom.for_tuning(loaded), out, device, address, mlflow)


def apply(
    folder: Annotated[str, typer.Argument(metavar="DIR_OR_RECIPE", help="The results of `tune`, or its recipe.json.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="Such as: -- python train.py")],
    address: Address = None,
) -> None:
    """Run the real training with the recipe that `tune` found."""
    from scalesweep.sweeps.applying import command as applying

    applying.apply(folder, command, address)


def run(
    sweep: Target,
    out: Out = None,
    assignments: Set = None,
    device: Device = "auto",
    address: Address = None,
    mlflow: Mlflow = None,
    side_effects: SideEffects = False,
    in_place: InPlace = False,
    epochs: Epochs = None,
    steps: Steps = None,
    price: Price = None,
) -> None:
    """Run what is missing of a sweep, and print the answer."""
    loaded = load_sweep(
        sweep, assignments, of_the_run(epochs, steps, price), side_effects=side_effects, in_place=in_place
    )
    _execute(loaded, out, device, address, mlflow)


def links(
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("links.json"),
    device: Device = "auto",
    address: Address = None,
) -> None:
    """Time all-reduce within and between a cluster's nodes, for `predict`."""
    from scalesweep.analysis.report import digits
    from scalesweep.sweeps.ray.links import measure

    _leave_job_folder()
    out = out.expanduser().absolute()
    if out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise InputError(f"{out} cannot be written. Give --out a file in a folder that exists.")
    found = measure(address, device, lambda text: terminal.say(text, error=True))
    out.write_text(found.model_dump_json(indent=2) + "\n")
    for place, link in {"Within a node": found.within, "Between nodes": found.between}.items():
        if link:
            rates = ", ".join(
                f"{digits.number(rate / 1e9)} at {size >> 20} MiB" for size, rate in link.bytes_per_s.items()
            )
            terminal.say(f"{place}: {digits.number(1e6 * link.latency_s)} microseconds a hop; GB/s: {rates}.")
    terminal.say("\n".join(found.slow_pairs) or "No pair is much slower than the others.")
    terminal.say(f"\nNext: scalesweep predict DIR --links {shlex.quote(str(out))}")


def _leave_job_folder() -> None:
    """A Ray job's folder is temporary, and results must outlast it."""
    if "working_dir_files" in Path.cwd().parts:
        (home := Path.home() / "scalesweep").mkdir(exist_ok=True)
        os.chdir(home)


def _execute(loaded: spec.Sweep, out: str | None, device: str, address: str | None, mlflow: str | None) -> None:
    _leave_job_folder()
    bytecode.keep(os.environ)

    from scalesweep.sweeps.runner import execute

    result = execute(loaded, out, device, address, mlflow)
    terminal.result(result)
    raise typer.Exit(int(result.failed))
