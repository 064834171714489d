"""Progress on standard error: a line for each trial, and on a terminal a bar below them."""

import time
from collections.abc import Sequence
from datetime import timedelta

import rich.progress
from rich.console import Console

from scalesweep.analysis.diagnosis.flags import DISTURBED, FIT, VERIFY, has
from scalesweep.analysis.report import digits
from scalesweep.sweeps.cli.terminal import one_line, plain
from scalesweep.sweeps.planners.schedule import Row, Task


class Progress:
    def __init__(self, names: Sequence[str]) -> None:
        self.began = time.monotonic()
        self._names = names
        self._console = Console(stderr=True, soft_wrap=True)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._done = 0
        self._first: float | None = None  # when the first trial began, after all the start-up

    def __enter__(self) -> "Progress":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def note(self, text: str) -> None:
        self._console.print(plain(text))

    def trial(self, task: Task, row: Row, left: int) -> None:
        if task.pruned:
            return
        self._done += 1
        self._first = self._first or time.monotonic() - (row["trial_s"] or 0)
        remaining = timedelta(seconds=round(left * (time.monotonic() - self._first) / self._done))
        if row["samples_per_s"] and task.role == FIT:
            result = "trains"
        elif has(row, VERIFY):
            result = "loss recorded"
        elif row["samples_per_s"]:
            result = f"{digits.number(row['samples_per_s'])} samples/s"
            notes = {" (a brief trial)": task.role, " (disturbed by other processes)": has(row, DISTURBED)}
            result += "".join(note for note, applies in notes.items() if applies)
        else:
            result = f"{row['status']}: {one_line(row['error'])[:360].rstrip('.')}"
        ending = f", {remaining} left" if left and not self._console.is_terminal else ""
        if task.purpose:  # of `tune`, which does not know its trials beforehand
            self.note(f"[{timedelta(seconds=round(time.monotonic() - self.began))}] {task.purpose}: {result}")
        else:
            self.note(f"[{self._done}/{self._done + left}] {task.point.label(self._names)}: {result}{ending}")
        self._bar.update(self._task, completed=self._done, total=self._done + left, description=f"{remaining} left")
