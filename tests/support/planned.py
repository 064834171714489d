"""Plays `tune`'s plan against a made-up training, whose rate and loss follow from its settings."""

import json
import math
import random
import time

from scalesweep.analysis.record import profiles, tuning
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.store import Manifest, Store
from scalesweep.sweeps.config import freedom, spec
from scalesweep.sweeps.planners.trials import Trials
from scalesweep.sweeps.planners.tune import Tune
from scalesweep.sweeps.tracking.record import _verdict
from scalesweep.trainables.process.trial import Outcome
from scalesweep.trainables.vocabulary.axes import share_a_process
from scalesweep.trainables.vocabulary.job import ENOUGH, Measure
from support import made_up

OWN = {"workers": 0, "precision": "default", "cache": "none", "data": "loader", "batch_per_gpu": 32, "threads": 16}


def step_ms(settings):
    """Loading, Python and kernels."""
    loading = 0 if settings["cache"] in ("host", "device") else 40 / (1 + (settings["workers"] or 0)) ** 2
    return loading, 2 if settings["cuda_graphs"] else 10, 3 if settings["precision"] == "bf16" else 6


class Played:
    def __init__(
        self,
        folder,
        costs=step_ms,
        changes=lambda task: {},
        noise=0.0,
        seed=0,
        done=None,
        device="cuda",
        start_s=1,
        sites=None,
        **content,
    ):
        self._waiting, self._start_s, self.starts = None, start_s, 0
        self.tasks, self.rows, self.seconds = [], dict(done or {}), 0
        self._costs, self._noise, self._random = costs, noise, random.Random(seed)
        sweep = freedom.for_tuning(spec.load({"command": "python -c pass"} | content, {}))
        store = Store(Folder(folder), Manifest("made-up", "0"))
        told = time.monotonic()
        settled = {name: row for name, row in self.rows.items() if row["status"] in ("ok", "verified")}
        trials = Trials(sweep, settled, self.rows, lambda: sweep.budget_seconds - self.seconds)
        plan = Tune(trials, device, store.folder)
        while task := plan.next():
            assert task.made >= told, "the trial before would be taken off its budget a second time"
            row = self._row(task) | changes(task)
            if row["trial_s"] > task.budget_s:
                row |= {"status": "timeout", "samples_per_s": None, "error": "Stopped.", "trial_s": task.budget_s}
            self._waiting = task.point if task.stays and row["status"] in ("ok", "skipped") else None
            if task.steps and row["status"] in ("ok", "verified"):
                own = random.Random(task.seed)
                curve = [own.gauss(2, 0.1) for _ in range(60 if task.steps == ENOUGH else task.steps)]
                tuning.add_losses(store, row, task.changes, task.seed, [loss + row.get("offset", 0) for loss in curve])
            if sites and task.tag == "first":
                store.folder.write(
                    profiles.trace_name(task.name), json.dumps({"metadata": {"scalesweep": {"sites": sites}}}).encode()
                )
            self.tasks.append(task)
            self.rows[task.name], self.seconds = row, self.seconds + row["trial_s"]
            told = time.monotonic()
            plan.tell(task, row)
        self.recipe, self.patch = plan.recipe, plan.patch
        self.reasons = {next(iter(each["settings"])): each["reason"] for each in getattr(plan.recipe, "rejected", [])}

    def _row(self, task):
        settings = OWN | {name: value for name, value in task.point.settings.items() if value is not None}
        loading, host, kernels = self._costs(task.point.settings)
        step = (loading + host + kernels) * math.exp(self._random.gauss(0, self._noise))
        (row,) = made_up.trials([1000 * settings["batch_per_gpu"] / step], **settings)
        row |= dict.fromkeys(["replay_host_ms", "replay_device_ms", "replay_alone_ms"], host + kernels)
        row |= {"kernel_ms": kernels, "wait_ms": loading, "load_ms": 40, "load_cpu_ms": 40, "epoch_samples": 5e4}
        row |= {"dataset_samples": 5e4}
        row |= {"trial": task.name, "point": task.point.id, "repeat": task.repeat, "flags": task.role or ""}
        row |= {"started_at_s": time.monotonic()}
        row |= {
            "warmup_steps": 5,
            "window_steps": int(1000 * (task.measure or Measure()).min_seconds / step),
            "dataset": "Made",
        }
        filling_s, waiting = 2 * (settings["cache"] == "device"), self._waiting
        if task.continues and waiting and share_a_process(task.point.settings, waiting.settings):
            begin = {"switch_s": filling_s * (waiting.settings["cache"] != "device"), "startup_s": None}
        else:
            begin, self.starts = {"switch_s": None, "startup_s": self._start_s + filling_s}, self.starts + 1
        stepped = 60 * bool(task.steps) + (task.role != "verify") * (5 + row["window_steps"])
        row |= begin | {"trial_s": sum(filter(None, begin.values())) + stepped * step / 1000 + task.probe}
        row["status"], row["error"] = _verdict(task, Outcome("ok"))
        if task.role == "verify":
            row["samples_per_s"] = row["step_ms"] = None
        return row | {"batches_checksum": "0", "repeated_samples": 0}
