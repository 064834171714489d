"""Copies a sweep's record into MLflow. Run as a program by `tracking.Tracker`, so that no outage can slow the sweep.

It reads requests, and writes replies, as lines of JSON. Every request can be repeated without making a duplicate.
"""

import contextlib
import json
import math
import os
import queue
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.profiles import FINDINGS, LINES
from scalesweep.analysis.record.schema import ENVIRONMENT, FIGURES, PROBES, VERIFIED, Row, setting_names, text
from scalesweep.analysis.record.store import PREDICTIONS, REPORT, STEPS, SUMMARY, TRIALS, Store, read_part
from scalesweep.analysis.record.tuning import LOSSES
from scalesweep.analysis.stats.influence import swept
from scalesweep.trainables.vocabulary.axes import label
from scalesweep.trainables.vocabulary.recipe import PATCH, RECIPE
from scalesweep.trainables.vocabulary.secrets import redact

_STATUS = {"ok": "FINISHED", VERIFIED: "FINISHED", "skipped": "KILLED", "pruned": "KILLED"}  # and every other is FAILED
_FILES = (TRIALS, SUMMARY, STEPS, REPORT, RECIPE, PATCH, LOSSES, FINDINGS, LINES, PREDICTIONS)
_CURVE_POINTS = 100
_RETRY_SECONDS = 10


class Mirror:
    def __init__(self, client: Any, store: Store) -> None:
        self._client, self._store = client, store
        manifest = store.manifest
        experiment = client.get_experiment_by_name(manifest.name)
        if experiment and experiment.lifecycle_stage == "deleted":
            raise RuntimeError(f"the experiment '{manifest.name}' is deleted; restore it, or use another store")
        kind = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its GenAI pages
        self._experiment = (
            experiment.experiment_id if experiment else client.create_experiment(manifest.name, tags=kind)
        )
        self._tags = {"scalesweep.sweep": manifest.sweep_id}
        self._runs: dict[str, Any] = {}  # by trial; the parent is ""
        page = None
        while page is None or page.token:
            query = f"tags.`scalesweep.sweep` = '{int(manifest.sweep_id, 16):032x}'"
            page = client.search_runs([self._experiment], query, page_token=page.token if page else None)
            for run in page:
                tags = run.data.tags
                self._runs[tags.get("scalesweep.trial", "")] = (
                    run.info.run_id,
                    tags.get("scalesweep.attempt"),
                    run.info.status,
                )
        if "" not in self._runs:
            tags = self._tags | {"workload": manifest.workload[:4000]}
            self._runs[""] = (
                client.create_run(self._experiment, tags=tags, run_name=manifest.name).info.run_id,
                None,
                "",
            )
        self.parent = self._runs[""][0]
        client.update_run(self.parent, status="RUNNING")

    def trial(self, row: Row, steps: pa.Table | None) -> str:
        from mlflow.entities import Metric, Param

        attempt, began = repr(row["started_at_s"]), int(1000 * row["started_at_s"])
        run, logged, status = self._runs.get(row["trial"], (None, None, None))
        if run and logged != attempt:  # a failure that has been retried
            self._client.set_terminated(run, "FAILED" if status == "RUNNING" else status)
            self._client.delete_run(run)
            run = None
        if run and status != "RUNNING":
            return str(run)
        settings = {name: row[name] for name in (*setting_names(row), "repeat", "device") if row[name] is not None}
        if not run:
            tags = {
                key: text(row[key])[:4000]
                for key in ("status", "error", "flags", "point", "cause", *ENVIRONMENT)
                if row.get(key)
            }
            tags |= {"scalesweep.trial": row["trial"], "scalesweep.attempt": attempt, "mlflow.parentRunId": self.parent}
            run = self._client.create_run(self._experiment, began, self._tags | tags, self._name(row)).info.run_id
            self._runs[row["trial"]] = run, attempt, "RUNNING"
        metrics = [Metric(name, row[name], began, 0) for name in (*FIGURES, *PROBES) if row.get(name) is not None]
        metrics += [Metric(name, value, began, step) for name, step, value in _curves(steps)]
        self._client.log_batch(run, metrics, [Param(key, text(value)[:4000]) for key, value in settings.items()])
        status = _STATUS.get(row["status"], "FAILED")
        self._client.set_terminated(run, status, began + int(1000 * (row.get("trial_s") or 0)))
        self._runs[row["trial"]] = run, attempt, status
        return str(run)

    def _name(self, row: Row) -> str:
        if row.get("purpose"):
            return str(row["purpose"][:240])
        shown = self._store.manifest.swept or ["gpus", "batch_per_gpu"]
        return f"{label({name: row.get(name) for name in shown})[:230]} #{row['repeat']}"

    def everything(self) -> None:
        store = Store.open(self._store.folder)
        left = dict(store.rows)
        for steps in store.steps():
            for name in pc.unique(steps["trial"]).to_pylist():
                known = self._runs.get(name, (None, None, "RUNNING"))
                fresh = known[2] == "RUNNING" or known[1] != repr(left[name]["started_at_s"])
                _reply(
                    trial=name,
                    run=self.trial(left.pop(name), steps.filter(pc.field("trial") == name) if fresh else None),
                )
        for name, row in left.items():
            _reply(trial=name, run=self.trial(row, None))

    def conclude(self, status: str, answer: dict[str, str], metrics: dict[str, float], traces: list[str]) -> None:
        from mlflow.entities import Metric, RunTag

        from scalesweep.sweeps.tracking import stores

        now = int(1000 * time.time())
        lines = "\n".join(f"{heading}: {sentence}" for heading, sentence in answer.items())
        note = textwrap.indent(lines, "    ")  # a code block, so that users' text is not read as Markdown
        self._client.log_batch(
            self.parent,
            [Metric(name, value, now, 0) for name, value in metrics.items() if math.isfinite(value)],
            tags=[RunTag("mlflow.note.content", note[:4000])],
        )
        try:
            self._list_points(now)
            with tempfile.TemporaryDirectory() as scratch:
                for name in filter(self._store.folder.has, (*_FILES, *traces)):
                    (copy := Path(scratch, Path(name).name)).write_bytes(self._store.folder.read(name))
                    stores.upload(self._client, self.parent, copy, name.rpartition("/")[0])
                    _reply(uploaded=name)
        finally:
            self.end(status)

    def _list_points(self, now: int) -> None:
        """One trial of each point also carries the point's own figures, and a saved view lists those."""
        from mlflow.entities import Metric, RunTag

        store = Store.open(self._store.folder)
        summary = pq.read_table(pa.BufferReader(store.folder.read(SUMMARY))).to_pandas()
        trials = {(row["point"], row["card"]): name for name, row in store.rows.items() if row["status"] == "ok"}
        for point in summary[summary["status"] == "ok"].to_dict("records"):
            if run := self._runs.get(trials.get((point["point"], point["card"]), "none")):
                figures = {"point_samples_per_s": point["samples_per_s"], "efficiency": point["efficiency"]}
                tags = {"scalesweep.listed": now, "limit": point["bottleneck"], "cause": point["cause"]}
                self._client.log_batch(
                    run[0],
                    [Metric(name, value, now, 0) for name, value in figures.items() if pd.notna(value)],
                    tags=[RunTag(name, str(value)) for name, value in tags.items() if pd.notna(value)],
                )
                _reply(listed=run[0])
        columns = ["metrics.`point_samples_per_s`", "metrics.`efficiency`", "tags.`limit`", "tags.`cause`"]
        view = {
            "searchFilter": f"tags.`scalesweep.listed` = '{now}'",
            "orderByKey": columns[0],
            "orderByAsc": False,
            "selectedColumns": [*columns, *(f"params.`{name}`" for name in swept(summary))],
        }
        key = store.manifest.sweep_id
        self._client.set_experiment_tag(self._experiment, f"mlflow.sharedViewState.{key}", json.dumps(view))
        _reply(view=f"#/experiments/{self._experiment}/runs?viewStateShareKey={key}")

    def end(self, status: str) -> None:
        self._client.set_terminated(self.parent, status)


def _curves(steps: pa.Table | None) -> list[tuple[str, int, float]]:
    """The first rank's steps, as means over stretches: sampling would hide the slow ones."""
    if steps is None or not len(steps := steps.filter(pc.field("rank") == 0)):
        return []
    stretches = np.array_split(np.arange(len(steps)), min(len(steps), _CURVE_POINTS))
    columns = {f"curve/{name}": steps[name].to_numpy() for name in ("step_ms", "wait_ms")}
    return [(name, int(at[0]), float(values[at].mean())) for name, values in columns.items() for at in stretches]


def _reply(**message: Any) -> None:
    with contextlib.suppress(BrokenPipeError):  # the driver is dead, and its runs still need closing
        os.write(int(sys.argv[1]), json.dumps(message).encode() + b"\n")


def _listen(requests: "queue.Queue[dict[str, Any]]") -> None:
    for line in sys.stdin:
        requests.put(json.loads(line))
    requests.put({"do": "quit"})


def serve() -> None:
    requests: queue.Queue[dict[str, Any]] = queue.Queue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    from scalesweep.sweeps.tracking import stores

    client = mirror = folder = None
    behind, retry_at = True, 0.0
    request: dict[str, Any] = {"do": "connect"}
    while request["do"] != "quit":
        folder = Folder(request["folder"]) if "folder" in request else folder
        try:
            if time.monotonic() >= retry_at or request["do"] == "flush":
                client = client or stores.connect()
                if folder:
                    mirror = mirror or Mirror(client, Store.open(folder))
                    if behind or request["do"] == "flush":
                        mirror.everything()
                        behind = False
                    elif request["do"] == "trial" and (part := read_part(folder, request["part"])):
                        _reply(trial=part[0]["trial"], run=mirror.trial(*part))
                    if request["do"] == "conclude":
                        mirror.conclude(**request["with"])
                        mirror = None
            _reply(done=request["do"])
        except Exception as error:
            # A request may have reached the server without its reply reaching us, so read its state afresh.
            mirror, behind, retry_at = None, True, time.monotonic() + _RETRY_SECONDS
            _reply(done=request["do"], error=redact(f"{type(error).__name__}: {error}")[:300])
        request = requests.get()
    if mirror:
        mirror.end("KILLED")


if __name__ == "__main__":
    serve()
    os._exit(0)
