"""The commands that answer from stored results."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Annotated

import typer

from scalesweep.sweeps.cli import terminal
from scalesweep.sweeps.cli.options import Epochs, Price, Results, Steps, of_the_run
from scalesweep.sweeps.config import values
from scalesweep.trainables.vocabulary.axes import AXES
from scalesweep.trainables.vocabulary.errors import InputError

_COMPARED_ROWS, _CANNOT_TELL = 200, 3


def report(
    folder: Results,
    mlflow: Annotated[str | None, typer.Option(metavar="URI", help="Also fill this MLflow store.")] = None,
) -> None:
    """Print the answer and write report.html, from Parquet alone."""
    from scalesweep.analysis.record.folder import Folder
    from scalesweep.analysis.record.store import Store
    from scalesweep.sweeps.tracking import lock
    from scalesweep.sweeps.tracking import tracker as tracking
    from scalesweep.sweeps.tracking.publish import publish

    uri, place = mlflow and tracking.resolve(mlflow), Folder(folder)
    Store.check(place)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock.hold(place))
        except lock.Unwritable:
            if uri:
                raise InputError(f"{place} cannot be written, and --mlflow notes its runs there. Use a copy.") from None
            terminal.result(publish(Store.open(place), None, save=False))
            return
        store, tracker = Store.open(place), None
        if uri:
            tracker = stack.enter_context(contextlib.closing(tracking.Tracker(uri)))
            tracker.follow(place.uri)
        terminal.result(publish(store, tracker))
    raise typer.Exit(int(bool(tracker and tracker.error)))


def compare(
    a: Results,
    b: Results,
    fail_below: Annotated[
        float | None,
        typer.Option(
            metavar="RATIO", min=0, help="Exit 1 if a point's second/first is below this; 3 if that is unsure."
        ),
    ] = None,
    fail_on_lines: Annotated[bool, typer.Option("--fail-on-lines", help="Exit 1 if a line got slower.")] = False,
) -> None:
    """Set two sweeps side by side: two cards, hosts, torch versions or commits."""
    from scalesweep.analysis import load
    from scalesweep.analysis.record import profiles
    from scalesweep.analysis.record.folder import Folder
    from scalesweep.analysis.record.store import Store
    from scalesweep.analysis.report import findings, tables
    from scalesweep.analysis.stats import comparison

    first, second = load(a), load(b)
    compared = comparison.compare(first, second)
    failing, unknown = (compared[:0],) * 2 if fail_below is None else comparison.gate(compared, fail_below)
    lines = {folder: profiles.gather(Store.open(Folder(folder)))[1].to_pandas() for folder in (a, b)}
    for folder in (a, b):
        if fail_on_lines and lines[folder].empty:
            raise InputError(f"{folder} holds no lines. Run it into a new folder, with `diagnose: true`.")
    slower = comparison.slower_lines(compared, lines[a], lines[b])
    terminal.say(f"A: {a}\nB: {b}\n{comparison.conclusion(compared)}\n")
    terminal.frame(tables.matched(compared), _COMPARED_ROWS)
    terminal.say()
    if len(slower):
        terminal.frame(findings.slower(slower), _COMPARED_ROWS)
        terminal.say()
    if len(differences := comparison.differences(first, second)):
        terminal.frame(differences)
    else:
        terminal.say("The recorded environments are the same.")
    for settings in failing["settings"]:
        terminal.say(f"Below {fail_below}: {settings}", error=True)
    for point in unknown.itertuples():
        why = "other processes took the cores" if point.disturbed else "its interval holds that ratio; add repeats"
        terminal.say(f"Cannot tell if below {fail_below}: {point.settings}, since {why}.", error=True)
    has_failed = len(failing) > 0 or (fail_on_lines and len(slower) > 0)
    raise typer.Exit(1 if has_failed else _CANNOT_TELL if len(unknown) else 0)


def _priced(text: str) -> tuple[str, float | None]:
    name, equals, price = text.partition("=")
    with contextlib.suppress(ValueError):
        if not equals or 0 < float(price.strip(" $")) < math.inf:
            return name, float(price.strip(" $")) if equals else None
    raise InputError(f"--card {text}: a price is a number above zero, for one GPU and hour, as in {name}=1.10.")


def predict(
    folder: Results,
    gpus: Annotated[
        str | None, typer.Option(metavar="2,4,8", help="The counts to predict. Default: those, or 1 with --card.")
    ] = None,
    card: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=PRICE]", help="Another card, and its price an hour. Repeatable.")
    ] = None,
    cards: Annotated[Path | None, typer.Option(metavar="FILE", help="Cards to add to the shipped table.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(metavar="N", min=1, help="Default: the links', or 8.")] = None,
    cores_per_node: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Default: the links', or the sweep's own.")
    ] = None,
    links: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FILE", help="From `links`; or nvlink, pcie, infiniband[-per-gpu], ethernet. Join two by +."
        ),
    ] = None,
    epochs: Epochs = None,
    steps: Steps = None,
    price: Price = None,
) -> None:
    """Say how a sweep's fastest one-GPU point will run on more GPUs or on other cards, before they are rented."""
    gpus = ("1" if card else "2,4,8") if gpus is None else gpus
    prices = dict(map(_priced, card or ()))
    counts = values.of_axis(AXES["gpus"], gpus.strip("[] ").split(","), "--gpus")
    given = of_the_run(epochs, steps, price)

    from scalesweep.analysis import load
    from scalesweep.analysis.record.folder import Folder
    from scalesweep.analysis.record.store import Store
    from scalesweep.analysis.report import cards as card_report
    from scalesweep.analysis.report import forecast
    from scalesweep.analysis.scale import other_cards, prediction
    from scalesweep.analysis.scale.cards import table

    store = Store.open(Folder(folder))
    run, summary, recipe = dataclasses.replace(store.manifest, **given), load(folder), store.recipe()
    if prices:
        nodes = {"links": links, "gpus_per_node": gpus_per_node, "cores_per_node": cores_per_node}
        point, rows = other_cards.forecast(
            summary, prices, table(cards), sorted({1, *counts}), run.price_per_gpu_hour, run.length, **nodes
        )
        terminal.sentences(forecast.origin(point, summary, recipe) | card_report.sentences(point, rows))
        terminal.say()
        terminal.frame(card_report.table(rows))
        return
    model, rows = prediction.forecast(
        summary, counts, run.price_per_gpu_hour, gpus_per_node, links, cores_per_node, run.length
    )
    terminal.sentences(forecast.origin(model.base, summary, recipe) | forecast.sentences(model, rows))
    terminal.say()
    terminal.frame(forecast.table(rows, model.base["device"]))
