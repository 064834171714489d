"""Writes a running sweep's trials, and refuses to mix them with another sweep's."""

import contextlib
import importlib.metadata
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from scalesweep.analysis.diagnosis.flags import DISTURBED, FIT, SLOWER, VERIFY, has
from scalesweep.analysis.record import profiles, tuning
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.schema import (
    ENVIRONMENT,
    FIGURES,
    PROBES,
    STEPS_SCHEMA,
    THREADS_SET,
    TRIAL,
    VERIFIED,
    Row,
)
from scalesweep.analysis.record.store import SUMMARY, TRIALS, Manifest, Store
from scalesweep.sweeps.config import grid
from scalesweep.sweeps.config.spec import Sweep
from scalesweep.sweeps.planners.schedule import Task
from scalesweep.sweeps.ray import shipping
from scalesweep.sweeps.ray.placement import Placement
from scalesweep.sweeps.tracking.inputs import InputLog
from scalesweep.trainables.process.trial import Outcome
from scalesweep.trainables.vocabulary.axes import AXES
from scalesweep.trainables.vocabulary.errors import InputError, SweepError
from scalesweep.trainables.vocabulary.secrets import is_secret, masked, redact

_SETTLED = ("ok", "oom")  # running again retries every other status
_COLUMNS = {*FIGURES, *TRIAL, *PROBES, *ENVIRONMENT}


@contextlib.contextmanager
def writing(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SweepError(
            redact(f"{folder} cannot be written: {error}. Finished trials are kept. Make room or restore access, ")
            + "then run the same command again."
        ) from None


class Record:
    def __init__(self, sweep: Sweep, folder: Folder) -> None:
        self._sweep = sweep
        self._common = {
            "scalesweep": importlib.metadata.version("scalesweep"),
            "commit": shipping.commit(sweep.target.folder),
        }
        self._stamps = self._source_stamps()
        self._next_refresh = 0.0
        self.begun = False
        self.asked = {point.id for point in sweep.points}  # the folder may hold other points, of an earlier grid
        if folder.has(TRIALS):
            self.store = Store.open(folder)
            self.store.check_steps()
        elif folder.has(SUMMARY) or folder.names("parts"):
            raise InputError(f"{folder} holds results but no {TRIALS}. Restore that file, or give another --out.")
        else:
            self.store = Store(folder, Manifest(sweep.name, uuid.uuid4().hex))
        measure = {
            f"measure.{key}": float(value) for key, value in asdict(sweep.measure).items() if key != "timeout_seconds"
        }
        if any(self.store.manifest.identity.get(key, value) != value for key, value in measure.items()):
            self.store.manifest = replace(self.store.manifest, refined_at_s=time.time())
        self._identity: dict[str, Any] = dict(measure)
        self.require({"name": sweep.name, "workload": sweep.target.fingerprint(), "pack": sweep.pack})
        spellings = {key: text for key, text in sweep.target.spelling.items() if not is_secret(key.partition("=")[0])}
        self.require({f"spelling of {key}": text for key, text in spellings.items()})
        self.inputs = InputLog(sweep.target, self.store, bool(self.settled()))
        if changed := self.inputs.changed():
            raise self._unmixable(f"{changed} has changed since they read it")

    def require(self, identity: dict[str, Any]) -> None:
        """Refuses a folder whose figures were measured otherwise."""
        self._identity |= identity
        stored = self.store.manifest.identity
        for key, value in identity.items():
            if stored.get(key, value) != value and self.settled():
                change = (
                    "code or command has changed" if key == "workload" else f"was {stored[key]}, and is now {value}"
                )
                raise self._unmixable(f"the {key} {change}")

    def _unmixable(self, reason: str) -> InputError:
        return InputError(
            f"{self.store.folder} holds trials that cannot be mixed with these: {reason}. "
            "Give another --out, and set the two side by side with `scalesweep compare`."
        )

    def settled(self) -> dict[str, Row]:
        """The trials that need not run again."""
        verified = set(tuning.losses(self.store.folder)["trial"])
        return {
            name: row
            for name, row in self.store.rows.items()
            if row["status"] in _SETTLED
            or row["samples_per_s"]
            or has(row, FIT)
            or (has(row, VERIFY) and name in verified)
        }

    def reusable(self) -> dict[str, Row]:
        """The same, less those that were disturbed, or are rougher than `measure` has since come to ask."""
        measure, settled = self._sweep.measure, self.settled()
        if self._sweep.tunes:  # its plan must find the rows that it has already acted on
            return settled

        def is_rough(row: Row) -> bool:
            if row["status"] != "ok" or row["started_at_s"] > self.store.manifest.refined_at_s:
                return False
            is_vague = (row["window_margin"] or 1) > measure.tolerance and row["window_s"] < measure.max_seconds
            return bool(is_vague or row["window_s"] < measure.min_seconds)

        return {name: row for name, row in settled.items() if not is_rough(row) and not has(row, DISTURBED)}

    def begin(self) -> None:
        sweep, store = self._sweep, self.store
        if store.manifest.identity and store.manifest.identity != self._identity and not self.settled():
            store.rows.clear()  # only failures, of something that has been changed since
            store.manifest = replace(store.manifest, sweep_id=uuid.uuid4().hex)
        store.manifest = replace(
            store.manifest,
            name=sweep.name,
            workload=redact(sweep.target.text),
            identity=self._identity,
            swept=grid.shown(sweep.points),
            price_per_gpu_hour=sweep.price_per_gpu_hour,
            epochs=sweep.epochs,
            steps=sweep.steps,
            objective=sweep.objective,
            scripted=bool(sweep.target.command),
            tuned=sweep.tunes,
        )
        self.name_first(sweep.points[0])
        scaling = {point.id: point.scaling for point in sweep.points}
        for row in store.rows.values():
            if scaling.get(row["point"], row["scaling"]) != row["scaling"]:
                row["scaling"] = "both"
        with writing(store.folder):
            store.merge()
        self.begun = True

    def name_first(self, point: grid.Point) -> None:
        """The point that the gain is measured from."""
        self.store.manifest = replace(self.store.manifest, first_point=point.id)

    def add(self, task: Task, outcome: Outcome, placement: Placement | None) -> Row:
        if placement:
            self._check_inputs(task, outcome)
        self.asked.add(task.point.id)
        row = self._row(task, outcome, placement)
        store, earlier = self.store, self.store.rows.get(task.name)
        if earlier and not placement and all(earlier[key] == row[key] for key in ("status", "error")):
            return earlier
        with writing(store.folder):
            if outcome.profiles:
                trace = profiles.examine(row, outcome.profiles, pd.DataFrame(outcome.steps[0]))
                row["cause"] = profiles.headline(trace)
                store.folder.write(profiles.trace_name(task.name), json.dumps(trace).encode())
            if outcome.losses:
                tuning.add_losses(store, row, task.changes, task.seed, outcome.losses)
            if placement:
                store.add(row, _steps(row, outcome))
            else:  # nothing ran, so nothing is lost if this row is
                store.rows[task.name] = row
            if outcome.log:
                store.folder.write(f"logs/{task.name}.log", redact(outcome.log).encode())
            if placement and (began := time.monotonic()) > self._next_refresh:
                store.write_trials()  # for those who look in while it runs, at a fiftieth of the time at most
                self._next_refresh = began + 50 * (time.monotonic() - began)
        return row

    def _row(self, task: Task, outcome: Outcome, placement: Placement | None) -> Row:
        point, figures = task.point, outcome.figures
        row: Row = dict.fromkeys(_COLUMNS) | {"started_at_s": time.time()} | self._common
        assert not (undeclared := figures.keys() - _COLUMNS - AXES.keys()), f"no column is declared for {undeclared}"
        row |= {name: value if name in AXES else masked(name, value) for name, value in point.settings.items()}
        row |= {name: value for name, value in figures.items() if name in _COLUMNS}
        if point.settings["threads"]:
            row |= {"threads": point.settings["threads"], THREADS_SET: True}
        if row["batch_per_gpu"] == grid.MAX:  # it was never tried
            row["batch_per_gpu"] = None
        status, error = _verdict(task, outcome)
        flags = [*outcome.flags, "packed"] if self._sweep.pack and outcome.status == "ok" else list(outcome.flags)
        flags += [task.role] if task.role and status in ("ok", "pruned", VERIFIED) else []
        if point.scripted:
            row |= {name: figures[name] for name in AXES if figures.get(name) is not None}
        if placement:
            row |= {"nodes": len(placement.shapes), "accelerator": placement.shapes[0].accelerator or None}
        return row | {
            "sweep": self._sweep.name,
            "point": point.id,
            "trial": task.name,
            "repeat": task.repeat,
            "purpose": task.purpose,
            "modes": ",".join(outcome.modes) or None,
            "scaling": point.scaling,
            "status": status,
            "error": error and redact(error)[:4000],
            "device": self._identity["device"],
            "flags": ",".join(flags),
        }

    def _source_stamps(self) -> list[int]:
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in self._sweep.target.sources]

    def _check_inputs(self, task: Task, outcome: Outcome) -> None:
        stamps, self._stamps = self._stamps, self._source_stamps()
        if stamps != self._stamps and self._sweep.target.fingerprint() != self._identity["workload"]:
            raise SweepError(
                "The workload's code changed during the sweep. Undo that and run again, or use a new --out."
            )
        with writing(self.store.folder):
            self.inputs.add(outcome.inputs, task.point.variables)
        if changed := self.inputs.changed():
            raise SweepError(f"{changed} changed during the sweep. Undo that and run again, or use a new --out.")


def _verdict(task: Task, outcome: Outcome) -> tuple[str, str | None]:
    if "cut_short" in outcome.flags:
        return "pruned", SLOWER
    if task.role == FIT and outcome.status == "ok":
        return "pruned", "It trains, and was tried only on the way to the largest batch."
    if task.role == VERIFY and outcome.status == "ok":
        return VERIFIED, None
    too_large = outcome.status == "failed" and outcome.too_large
    if task.role == FIT and too_large and task.point.settings["batch_per_gpu"] > 1:
        return "pruned", outcome.error
    return outcome.status, outcome.error


def _steps(row: Row, outcome: Outcome) -> pa.Table:
    tables = []
    for rank, columns in outcome.steps.items():
        names = {"trial": row["trial"], "point": row["point"], "repeat": row["repeat"], "rank": rank}
        tables.append(
            pa.table(columns | {key: [value] * len(columns["step"]) for key, value in names.items()}, STEPS_SCHEMA)
        )
    return pa.concat_tables(tables) if tables else STEPS_SCHEMA.empty_table()
