"""Does `search: best` find the best? python benchmarks/replay.py [RESULTS...]

Replays it over 200 seeds on simulated grids, and on each full sweep's results that are named: by default the grid of
search.py, as recorded on an H100. Random search and Optuna's TPE get as much time as it took, all of it for choosing,
and pick the point with the highest mean.
"""

import functools
import math
import random
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import optuna
from grids import WINDOW_S, Recorded, Simulated, play

from scalesweep.sweeps.config import grid as axes
from scalesweep.sweeps.planners.schedule import FullGrid
from scalesweep.sweeps.planners.search import Search

SEEDS = 200


def ours(grid):
    """The point chosen, and the seconds used."""
    played = play(grid, Search(grid.sweep, grid.sweep.points, {}, lambda: math.inf))
    winner = next(task.point for task, _ in played if not task.role and not task.pruned)
    return winner.id, sum(row["trial_s"] for _, row in played)


def rival(grid, seconds, ask, tell=lambda rate: None):
    seen = defaultdict(list)
    while seconds > 0:
        point = ask()
        figures, cost = grid.trial(point) if point else ({"samples_per_s": None}, 0.01)
        tell(rate := figures["samples_per_s"] or 0)
        seen[point and point.id].append(rate)
        seconds -= cost + WINDOW_S * bool(rate)
    return max(seen, key=lambda name: statistics.fmean(seen[name]))


def at_random(grid, seconds, seed):
    points = grid.sweep.points
    return rival(grid, seconds, (random.Random(seed).sample(points, len(points)) * 100).pop)


def by_tpe(grid, seconds, seed):
    points, names = grid.sweep.points, axes.shown(grid.sweep.points)
    known = {tuple(point.settings[name] for name in names): point for point in points}
    values = {name: list(dict.fromkeys(point.settings[name] for point in points)) for name in names}
    study, trials = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed)), []

    def ask():
        trials.append(study.ask())
        return known.get(tuple(trials[-1].suggest_categorical(name, values[name]) for name in names))

    return rival(grid, seconds, ask, lambda rate: study.tell(trials[-1], rate))


def replay(name, make):
    found, shares = defaultdict(list), []
    for seed in range(SEEDS):
        grid = make(seed)
        chosen, seconds = ours(grid)
        full = play(grid, FullGrid(grid.sweep.points, grid.sweep.repeats, True, {}))
        shares.append(seconds / sum(row["trial_s"] for _, row in full))
        picks = {"search: best": chosen, "random": at_random(grid, seconds, seed), "TPE": by_tpe(grid, seconds, seed)}
        for method, pick in picks.items():
            found[method].append(1 - grid.truth.get(pick, 0) / max(grid.truth.values()))
    share = f"a median {statistics.median(shares):.0%} of the full grid's time, at most {max(shares):.0%}"
    print(f"{name}, {len(grid.sweep.points)} points: {share}")
    for method, losses in found.items():
        near = statistics.fmean(loss <= 0.02 for loss in losses)
        print(f"  {method}: within 2% of the best in {near:.1%}, mean shortfall {statistics.fmean(losses):.2%}")


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    replay("simulated", Simulated)
    for folder in sys.argv[1:] or [Path(__file__).with_name("resnet50-h100")]:
        replay(folder, functools.partial(Recorded, folder=folder))
