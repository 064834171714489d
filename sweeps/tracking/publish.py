"""From the trials on disk to everything a user reads: the summary, the page, the answer and MLflow."""

from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from scalesweep.analysis.diagnosis.flags import sound
from scalesweep.analysis.record import profiles
from scalesweep.analysis.record.store import PREDICTIONS, REPORT, SUMMARY, Store
from scalesweep.analysis.record.tuning import losses
from scalesweep.analysis.report import page
from scalesweep.analysis.report import recipe as recipes
from scalesweep.analysis.report.answer import answer, best_point
from scalesweep.analysis.report.findings import Focus
from scalesweep.analysis.scale.prediction import forecast
from scalesweep.analysis.stats.summary import summarize
from scalesweep.sweeps.tracking.record import writing
from scalesweep.sweeps.tracking.tracker import Tracker
from scalesweep.trainables.vocabulary.recipe import Recipe

_PREDICTED_GPUS = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Result:
    store: Store
    summary: pd.DataFrame
    answer: dict[str, str]
    tracker: Tracker | None
    failed: bool
    recipe: Recipe | None
    saved: bool = True


def publish(
    store: Store, tracker: Tracker | None, asked: set[str] | None = None, complete: bool = True, save: bool = True
) -> Result:
    """`asked` are the points whose failures count; by default all."""
    trials = store.trials()
    summary = summarize(trials, store.manifest.price_per_gpu_hour, store.manifest.length)
    recipe = store.recipe()
    tables = dict(zip((profiles.FINDINGS, profiles.LINES), profiles.gather(store), strict=True))
    findings, lines = (table.to_pandas() for table in tables.values())
    point = recipe.point if recipe else best_point(summary, store.manifest)
    focus = Focus.of(point, store, findings, lines)
    sentences = recipes.answer(recipe, summary, store, focus) if recipe else answer(summary, store.manifest, focus)
    tuned = (recipe, losses(store.folder)) if recipe else None
    if not save:
        return Result(store, summary, sentences, None, False, recipe, saved=False)
    predicted = None
    if len(sound(summary).query("device == 'cuda' and gpus == 1").dropna(subset="gradient_mib")):
        predicted = forecast(summary, _PREDICTED_GPUS, store.manifest.price_per_gpu_hour, length=store.manifest.length)
        tables[PREDICTIONS] = pa.Table.from_pandas(predicted[1], preserve_index=False)
    with writing(store.folder):
        store.merge()
        for name, table in (tables | {SUMMARY: pa.Table.from_pandas(summary, preserve_index=False)}).items():
            store.write(name, table)
        store.folder.write(
            REPORT, page.render(summary, store.manifest, sentences, tuned, findings, focus, predicted).encode()
        )
    statuses = set(trials["status"] if asked is None else trials.loc[trials["point"].isin(asked), "status"])
    failed = bool(statuses & {"failed", "timeout"}) or not statuses & {"ok", "oom"}
    metrics = {"best_samples_per_s": float(sound(summary)["samples_per_s"].max())}
    if recipe:  # a lever that crashes is one of its results
        failed = False
        metrics |= {"gain": recipe.gain, "gain_low": recipe.gain_low, "gain_high": recipe.gain_high}
    if tracker:
        tracker.flush()
        for name, run in list(tracker.run_ids.items()):
            store.rows[name]["mlflow_run_id"] = run
        with writing(store.folder):
            store.write_trials()
        status = "KILLED" if not complete else "FAILED" if failed else "FINISHED"
        tracker.conclude(status, sentences, metrics, [focus.trace] if focus else [])
    return Result(store, summary, sentences, tracker, failed, recipe)
