"""The commands that come before a sweep."""

from pathlib import Path
from typing import Annotated, Any

import typer

from scalesweep.sweeps.cli import terminal
from scalesweep.sweeps.cli.options import Set, Target, load_sweep
from scalesweep.sweeps.config import grid
from scalesweep.trainables.vocabulary.axes import PARAM, spell
from scalesweep.trainables.vocabulary.secrets import masked

_PLANNED_ROWS = 200
# The least and the most seconds.
_SWEEP_START, _WORKLOAD_START, _SCRIPT_START, _DIAGNOSIS = (15, 60), (1, 6), (4, 20), (2, 5)


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a study folder that runs at once. Overwrites nothing."""
    from scalesweep.sweeps.cli.scaffold import scaffold

    for path, written in scaffold(folder):
        terminal.say(f"{'wrote' if written else 'kept '} {path}")
    terminal.say(f"\nNext: scalesweep run {folder / 'sweep.yaml'}")


def plan(sweep: Target, assignments: Set = None) -> None:
    """List the points and trials of a sweep. Starts nothing."""
    loaded = load_sweep(sweep, assignments)
    points, names = loaded.points, grid.swept(loaded.points) or ["gpus", "batch_per_gpu"]
    conflicts = [point.conflict() for point in points]
    rows: list[list[Any]] = [
        [
            *(spell(masked(name, point.settings[name])) for name in names),
            point.scaling,
            f"skipped: {why}" if why else "",
        ]
        for point, why in zip(points[:_PLANNED_ROWS], conflicts, strict=False)
    ]
    terminal.table([*(name.removeprefix(PARAM) for name in names), "scaling", ""], rows)
    if len(points) > _PLANNED_ROWS:
        terminal.say(f"... and {len(points) - _PLANNED_ROWS:,} more")
    trials, measure = conflicts.count(None) * loaded.repeats, loaded.measure
    start = _SCRIPT_START if loaded.target.command else _WORKLOAD_START
    diagnosed = conflicts.count(None) if loaded.diagnose else 0
    least, most = (
        (_SWEEP_START[end] + trials * (window + start[end]) + diagnosed * _DIAGNOSIS[end]) / 60
        for end, window in enumerate((measure.min_seconds, measure.max_seconds))
    )
    terminal.say(f"\n{loaded.name}: {len(points):,} points, {trials:,} trials ({loaded.repeats} repeats).")
    terminal.say(
        f"About {least:,.1f} to {most:,.1f} minutes on one node, allowing {start[0]} to {start[1]} s to start each "
        "trial. Compiling, or reading a large dataset, adds to that. Points that the cluster cannot hold are skipped."
    )
    if loaded.search == "best":
        terminal.say("That is for the full grid. `search: best` runs a part of it, and the larger the grid the less.")
    if sought := sum(point.settings["batch_per_gpu"] == grid.MAX for point in points):
        terminal.say(f"Finding {sought} largest batches adds up to about {15 * sought} short trials.")
