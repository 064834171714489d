"""Grids that a search can be replayed on without a GPU: simulated ones, and the results of real full sweeps."""

import math
import random
from collections import defaultdict

import pandas as pd

from scalesweep.sweeps.config import spec
from scalesweep.trainables.vocabulary.axes import AXES, PARAM

FIVE_AXES = {
    "gpus": 1,
    "batch_per_gpu": [32, 64, 128, 256],
    "cudnn_benchmark": [False, True],
    "workers": [2, 8, 16],
    "precision": ["fp32", "tf32", "fp16", "bf16"],
}
WINDOW_S, GIVE_UP_S, REPLAYS_S, PROBES_S = 2, 0.3, 0.7, 1.2


def sweep_of(grid, **more):
    return spec.load({"workload": "resnet50", "grid": grid, "search": "best"} | more, {})


class Simulated:
    """A card and a loader, of which the slower sets the pace. Every effect is drawn anew for each seed.

    Half precision and large batches usually help, but not always. Each pair of settings interacts, one combination in
    ten falls off a cliff, one in twenty gets a lucky kernel, and large batches may not fit. Repeats spread by 0.3% when
    the card sets the pace and by 3% when the loader does, which puts 95% of the latter within 7%.
    """

    def __init__(self, seed, **more):
        self.sweep = sweep_of(FIVE_AXES, **more)
        self._random = draw = random.Random(seed)
        half, small = draw.uniform(0.8, 3.5), draw.uniform(0, 80)
        self._precision = {"fp32": 1, "tf32": draw.uniform(1, 2), "fp16": half, "bf16": half * draw.uniform(0.9, 1.1)}
        self._batch = {size: size / (size + small) * draw.lognormvariate(0, 0.08) for size in (32, 64, 128, 256)}
        self._cudnn, self._tuning_s = draw.uniform(0.97, 1.25), draw.uniform(2, 12)
        self._worker, self._cores = math.exp(draw.uniform(math.log(60), math.log(900))), draw.choice([8, 16, 32])
        self._fits = draw.choice([64, 128, 256])
        self._pair = defaultdict(lambda: draw.lognormvariate(0, 0.05))
        self._luck = defaultdict(lambda: draw.choices([draw.uniform(0.3, 0.8), draw.uniform(1, 1.3), 1], [2, 1, 17])[0])
        self._parts = {point.id: self._rates(point.settings) for point in self.sweep.points}
        self.truth = {name: parts[0] for name, parts in self._parts.items() if parts}

    def _rates(self, settings):
        batch, cudnn, workers, precision = (settings[name] for name in list(FIVE_AXES)[1:])
        if batch > self._fits * (2 if precision in ("fp16", "bf16") else 1):
            return None
        card = 1000 * self._precision[precision] * self._batch[batch] * self._cudnn**cudnn
        card *= self._pair[batch, precision] * self._pair[batch, cudnn] * self._pair[precision, cudnn]
        card *= self._luck[batch, precision, cudnn]
        loader = self._worker * min(workers, self._cores) * self._pair["loader", batch, workers]
        crowding = 0.93 if workers > self._cores else 1
        return min(card, loader) * crowding, card, loader < card

    def trial(self, point):
        """A trial's figures, and the seconds before its window."""
        if not (parts := self._parts[point.id]):
            return {"status": "oom", "error": "CUDA out of memory", "samples_per_s": None}, 3
        (rate, card, starved), batch = parts, point.settings["batch_per_gpu"]
        noise = 0.03 if starved else 0.003
        step = 1000 * batch / (seen := rate * self._random.lognormvariate(0, noise))
        replay = 1000 * batch / card * self._random.lognormvariate(0, 0.015)
        figures = {"status": "ok", "samples_per_s": seen, "step_ms": step, "restart_ms": 0, "window_margin": noise}
        figures |= {"wait_ms": max(0.2, step - replay) if starved else 0.2}
        figures |= {"replay_host_ms": replay, "replay_device_ms": 0.95 * replay}
        return figures, 3 + self._tuning_s * point.settings["cudnn_benchmark"]


class Recorded:
    """A full sweep's results. A trial is one of the point's real repeats, and the truth is their mean."""

    def __init__(self, seed, folder):
        trials = pd.read_parquet(f"{folder}/trials.parquet").query("status in ('ok', 'oom')")
        names = [name for name in AXES if name in trials and name not in ("global_batch", "nodes", "accelerator")]
        assert all(trials[name].nunique() < 2 for name in trials if name.startswith(PARAM)), "params are not replayed"
        rows = trials.astype(object).where(trials.notna(), None).to_dict("records")
        self._rows, self._random = defaultdict(list), random.Random(seed)
        for row in rows:
            self._rows[tuple(row[name] for name in names)].append(row)
        self._key = lambda point: tuple(point.settings[name] for name in names)
        sweep = sweep_of({name: list(dict.fromkeys(row[name] for row in rows)) for name in names})
        self.sweep = spec.Sweep(**vars(sweep) | {"points": [p for p in sweep.points if self._key(p) in self._rows]})
        rates = {p.id: [row["samples_per_s"] for row in self._rows[self._key(p)]] for p in self.sweep.points}
        self.truth = {name: sum(each) / len(each) for name, each in rates.items() if all(each)}

    def trial(self, point):
        rows = self._rows[self._key(point)]
        row, probed = self._random.choice(rows), max(rows, key=lambda row: row["replay_host_ms"] or 0)
        figures = {name: row[name] for name in ("status", "error", "samples_per_s", "window_margin")}
        figures |= {name: row[name] for name in ("step_ms", "wait_ms", "restart_ms")}
        figures |= {name: probed[name] for name in ("replay_host_ms", "replay_device_ms")}
        return figures, min(row["trial_s"] - (row["window_s"] or 0) for row in rows)


def play(grid, schedule, clock=None):
    """Runs a schedule on a grid. Returns its tasks with their rows; `clock` is a list that holds the seconds used."""
    played, clock = [], clock or [0]
    while task := schedule.next():
        row = task.point.settings | {"point": task.point.id, "repeat": task.repeat, "flags": task.role or ""}
        if task.pruned:
            row |= {"status": "pruned", "error": task.pruned, "samples_per_s": None, "trial_s": 0}
        else:
            figures, seconds = grid.trial(task.point)
            if rate := figures["samples_per_s"]:
                cut = rate * (1 + (figures["window_margin"] or 0.25)) < task.give_up_below
                seconds += (GIVE_UP_S if cut else WINDOW_S) + task.probe * (REPLAYS_S if task.role else PROBES_S)
                figures |= {"status": "pruned"} if cut else {}
            row |= figures | {"trial_s": seconds}
        clock[0] += row["trial_s"]
        schedule.tell(task, row)
        played.append((task, row))
    return played
