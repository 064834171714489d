"""Results on standard output. The answer comes first."""

import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from scalesweep.trainables.vocabulary.secrets import redact

if TYPE_CHECKING:
    import pandas as pd

    from scalesweep.sweeps.tracking.publish import Result
    from scalesweep.trainables.vocabulary.recipe import Recipe

_ROWS, _FAILURES = 20, 10


def plain(text: str) -> Text:
    """Users' text is neither markup nor terminal codes, and may hold letters that the locale lacks."""
    if not (encoding := sys.stdout.encoding or "utf-8").lower().startswith("utf"):
        text = text.replace("±", "+/-").encode(encoding, "backslashreplace").decode(encoding)
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", " ", redact(text)))


def one_line(reason: str) -> str:
    """A crash says how it ended first, and why last."""
    first, *rest = [line.strip() for line in reason.strip().splitlines()] or [""]
    return f"{first} {rest[-1][:200]}" if rest else first


def say(text: str = "", error: bool = False) -> None:
    Console(stderr=error, soft_wrap=True).print(plain(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(box=None, pad_edge=False, padding=(0, 1))
    for heading in headings:
        grid.add_column(plain(heading), overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    # A figure cut to fit would be a wrong one, so lines are as long as they need to be.
    with (console := Console(width=10_000)).capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def frame(text: "pd.DataFrame", limit: int | None = None) -> None:
    table(list(text.columns), text.head(limit).to_numpy().tolist() if limit else text.to_numpy().tolist())
    if limit and len(text) > limit:
        say(f"... and {len(text) - limit} more")


def sentences(by_heading: dict[str, str]) -> None:
    width = max(map(len, by_heading))
    for heading, sentence in by_heading.items():
        say(f"{heading:{width}}  {sentence}")


def result(found: "Result") -> None:
    say()
    sentences(found.answer)
    if found.recipe:
        _recipe(found.recipe, found.summary)
    else:
        _points(found.summary)
    folder = str(found.store.folder)
    files = "recipe.json, losses.parquet" if found.recipe else "summary.parquet"
    if not found.saved:
        say(f"\n{folder} cannot be written, so its files are as they were.", error=True)
        return
    say(f"\nResults: {folder} (report.html, {files}, findings.parquet, trials.parquet, steps.parquet)")
    if found.tracker and found.tracker.error:
        say(f"MLflow at {found.tracker.uri} is incomplete: {found.tracker.error}", error=True)
        say(f"Nothing is lost. Fill it later with: scalesweep report {shlex.quote(folder)} --mlflow URI", error=True)
    elif found.tracker:
        say(f"MLflow:  {found.tracker.directions()}")


def _recipe(found: "Recipe", summary: "pd.DataFrame") -> None:
    from scalesweep.analysis.diagnosis import flags
    from scalesweep.analysis.report import recipe

    if found.rejected:
        say("\nNot kept:")
    for change, reason in recipe.rejected(found).to_numpy():
        say(f"  {change}: {one_line(reason)}")
    if notes := flags.explain(summary):
        say("\n" + "\n".join(notes))


def _points(summary: "pd.DataFrame") -> None:
    from scalesweep.analysis.diagnosis import flags
    from scalesweep.analysis.report import tables

    if len(ranking := tables.ranking(summary)):
        say()
        frame(ranking, _ROWS)
    failures = tables.failures(summary)
    notes = [f"{status}: {points}: {reason}" for status, points, reason in failures.head(_FAILURES).to_numpy()]
    if len(failures) > _FAILURES:
        notes.append(f"... and {len(failures) - _FAILURES} more reasons")
    if notes := notes + flags.explain(summary):
        say("\n" + "\n".join(notes))
