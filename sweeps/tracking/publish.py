"""From the trials on disk to everything a user reads: the summary, the page, the answer and MLflow."""

from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from scalesweep.analysis.diagnosis.flags import sound
from scalesweep.analysis.record.store import REPORT, SUMMARY, Store
from scalesweep.analysis.report import page
from scalesweep.analysis.report.answer import answer
from scalesweep.analysis.stats.summary import summarize
from scalesweep.sweeps.tracking.record import writing
from scalesweep.sweeps.tracking.tracker import Tracker


@dataclass(frozen=True)
class Result:
    store: Store
    summary: pd.DataFrame
    answer: dict[str, str]
    tracker: Tracker | None
    failed: bool


def publish(store: Store, tracker: Tracker | None, asked: set[str] | None = None, complete: bool = True) -> Result:
    """`asked` are the points whose failures count; by default all."""
    trials = store.trials()
    summary = summarize(trials, store.manifest.price_per_gpu_hour)
    with writing(store.folder):
        store.merge()
        store.write(SUMMARY, pa.Table.from_pandas(summary, preserve_index=False))
        sentences = answer(summary, store.manifest)
        store.folder.write(REPORT, page.render(summary, store.manifest, sentences).encode())
    statuses = set(trials["status"] if asked is None else trials.loc[trials["point"].isin(asked), "status"])
    failed = bool(statuses & {"failed", "timeout"}) or not statuses & {"ok", "oom"}
    if tracker:
        tracker.flush()
        for name, run in list(tracker.run_ids.items()):
            store.rows[name]["mlflow_run_id"] = run
        with writing(store.folder):
            store.write_trials()
        status = "KILLED" if not complete else "FAILED" if failed else "FINISHED"
        tracker.conclude(status, sentences, {"best_samples_per_s": float(sound(summary)["samples_per_s"].max())})
    return Result(store, summary, sentences, tracker, failed)
