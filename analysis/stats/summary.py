"""From trials to points."""

import os

import numpy as np
import pandas as pd

from scalesweep.analysis.diagnosis import split
from scalesweep.analysis.diagnosis.flags import DISTURBED, SEARCH, SLOWER, sound
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.schema import (
    ENVIRONMENT,
    FIGURES,
    PROBES,
    THREADS_SET,
    VERIFIED,
    Columns,
    setting_names,
)
from scalesweep.analysis.record.store import Store
from scalesweep.analysis.scale import series
from scalesweep.analysis.stats import hosts, intervals, runs
from scalesweep.trainables.vocabulary.errors import InputError

_STATUS_ORDER = ["ok", "oom", "failed", "timeout", "skipped", "pruned", VERIFIED]
_WORTH_KNOWING = 1.05
_PEAKS = ["peak_memory_gib", "warmup_peak_memory_gib"]

DERIVED: Columns = {
    "repeats": (int, "trials behind the figure"),
    "samples_per_s_low": (float, "95% interval over the repeats, with `_high`; null for one repeat"),
    "samples_per_s_sd": (float, "standard deviation over the repeats"),
    "overall_samples_per_s": (float, "with validation and checkpoints, where a trial showed how often they come"),
    "validation_share": (float, "of that time, or of an epoch; likewise `checkpoint_share`"),
    "slow_host": (str, "one that ran some of the repeats, and is slower than its peers at the same points"),
    "slow_host_ratio": (float, "its rate over theirs"),
    "looks": (int, "brief trials that `search: best` gave the point"),
    "search_samples_per_s": (float, "what `search: best` saw in its brief looks; rough"),
    "speedup": (float, "against the same settings on `baseline_gpus`, with `_low` and `_high`"),
    "efficiency": (float, "speed-up over the growth in GPUs, 1 is ideal; with `_low` and `_high`"),
    "speedup_scaling": (str, "the series those two come from"),
    "bottleneck": (
        str,
        "the largest of the next five, which add up to `step_ms`; a part that was not measured is null",
    ),
    "input_ms": (float, "waiting for the loader"),
    "transfer_ms": (float, "copying batches to the card"),
    "host_ms": (float, "the card idle while Python works; without a DataLoader, making the batch too"),
    "compute_ms": (float, "kernels; on CPU, the whole step on a ready batch"),
    "communication_ms": (float, "exchange between GPUs that compute does not hide"),
    "ceiling_samples_per_s": (float, "the rate if the bottleneck were gone; null if nothing else would limit it"),
    "input_cause": (str, "`storage`, `decoding` or `restarts`, where input is over a tenth of the step"),
    "workers_needed": (float, "loader workers per process that would keep up"),
    "tflop_per_s": (float, "achieved per GPU"),
    "matmul_fraction": (float, "`tflop_per_s` over `matmul_tflop_per_s`"),
    "epoch_s": (float, "time of an epoch's steps"),
    "gpu_hours_per_million": (float, "GPU time per million samples"),
    "cost_per_million": (float, "that time at `price_per_gpu_hour`"),
    "cost_per_epoch": (float, "likewise"),
    "run_s": (float, "the whole run, with its start, validation and checkpoints; null if its length is not known"),
    "run_cost": (float, "that time at `price_per_gpu_hour`"),
    "frontier": (bool, "no other point is both faster and cheaper"),
}


def load(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """The summary of one or more sweeps, a row per point. It includes an interrupted sweep's finished trials."""
    if not folders:
        raise InputError("Give at least one results folder.")
    stores = [Store.open(Folder(folder)) for folder in folders]
    frames = [summarize(store.trials(), store.manifest.price_per_gpu_hour, store.manifest.length) for store in stores]
    return pd.concat(frames, ignore_index=True)


def summarize(
    trials: pd.DataFrame, price_per_gpu_hour: float | None = None, length: runs.Length | None = None
) -> pd.DataFrame:
    """Fastest first. Trials on different cards are never pooled."""
    trials = trials.assign(flags=trials["flags"].fillna(""))
    # The looks that chose a winner would inflate it. They count only while a search has nothing else.
    looks = trials["flags"].str.contains(SEARCH)
    trials["look"] = trials["samples_per_s"].where(looks)
    if ((trials["status"] == "ok") & ~looks).any():
        trials.loc[looks, ["status", "error"]] = ["pruned", SLOWER]
    # A disturbed repeat counts only where its point has no quiet one.
    disturbed, counted = trials["flags"].str.contains(DISTURBED), trials["status"] == "ok"
    trials.loc[counted & disturbed & (counted & ~disturbed).groupby(trials["point"]).transform("any"), "status"] = (
        "pruned"
    )
    trials["order"] = trials["status"].map(_STATUS_ORDER.index)
    trials = trials.sort_values(["order", "repeat"], kind="stable")
    # A trial that died may not know its card. It belongs with the point's other repeats.
    trials["card"] = trials["card"].fillna(trials.groupby("point")["card"].transform("first"))
    trials["key"] = trials.groupby(["point", "card"], dropna=False, sort=False).ngroup()
    best = trials[trials["order"] == trials.groupby("key")["order"].transform("min")]
    ok = trials[trials["status"] == "ok"]
    measured = ok.groupby("key")

    described = ["sweep", "point", *setting_names(trials.columns), "scaling", "status", "error", "device"]
    points = best.groupby("key")[[*described, THREADS_SET] if THREADS_SET in trials else described].first()
    rate = measured["samples_per_s"].agg(["mean", "std", "count"]).reindex(points.index)
    points["repeats"] = rate["count"].fillna(0).astype(int)
    points["samples_per_s"] = rate["mean"]
    low, high = intervals.mean_interval(rate["mean"], rate["std"], rate["count"])
    points = points.assign(samples_per_s_low=low, samples_per_s_high=high, samples_per_s_sd=rate["std"])
    points["looks"] = looks.groupby(trials["key"]).sum().astype(int)
    points["search_samples_per_s"] = trials.groupby("key")["look"].mean()
    points = points.join(measured[[name for name in FIGURES if name != "samples_per_s"]].mean())
    points[_PEAKS] = measured[_PEAKS].max()
    points["step_ms"] = 1000 / points["steps_per_s"]
    host, ratio = hosts.slowest(ok[~ok["flags"].str.contains(DISTURBED)]) or (None, np.nan)
    ran_there = points.index.isin(ok.loc[ok["host"] == host, "key"])
    points["slow_host"] = pd.Series(host, points.index, "string").where(ran_there)
    points["slow_host_ratio"] = np.where(ran_there, ratio, np.nan)
    points["flags"] = _flags(trials, points)
    environment = [name for name in ENVIRONMENT if name not in points]
    points = points.join(best.groupby("key")[environment].first()).join(
        measured[[*PROBES, "cause", "buckets", "operators", "inert_axes", "length_source"]].first()
    )
    points = points.join(series.own_gains(points))
    superlinear = points["efficiency"] > series.MOST_EFFICIENT
    points.loc[superlinear, "flags"] = (points.loc[superlinear, "flags"] + ",superlinear").str.lstrip(",")
    points = _with_costs(_with_pauses(_with_diagnosis(points, ok)), price_per_gpu_hour)
    points["run_s"] = runs.seconds(points, length or runs.Length())
    points["run_cost"] = points["run_s"] * points["gpus"].astype(float) / 3600 * (price_per_gpu_hour or np.nan)
    return points.sort_values("samples_per_s", ascending=False, kind="stable").reset_index(drop=True)


def _unsteady(ok: pd.DataFrame, points: pd.DataFrame) -> pd.Series:
    """Where longer windows could put another point first, or move the fastest rate by a tenth.

    A tuning keeps its windows short, and adds pairs until their interval settles the matter.
    """
    is_unsteady = ok["flags"].str.contains("unsteady") & ok["purpose"].isna()
    margins = ok["window_margin"].fillna(1).where(is_unsteady, 0)
    margin = ((margins**2).groupby(ok["key"]).sum() ** 0.5 / points["repeats"]).reindex(points.index).fillna(0)
    rate = points["samples_per_s"]
    is_first = rate == rate.max()
    may_lead = ~is_first & (rate * np.exp(np.hypot(margin, margin[is_first].max())) > _WORTH_KNOWING * rate.max())
    return (margin > 0.05) & (may_lead | (is_first & (may_lead.any() | (margin > 0.1))))


def _flags(trials: pd.DataFrame, points: pd.DataFrame) -> pd.Series:
    ok = trials[trials["status"] == "ok"].groupby("key")
    raised = {
        "unsteady": _unsteady(ok.obj, points),
        "slow_host": points["slow_host"].notna(),
        "single_repeat": (points["repeats"] == 1) & ok["purpose"].count().reindex(points.index).eq(0),
        "some_repeats_failed": (trials["order"].between(1, 3).groupby(trials["key"]).any()) & (points["repeats"] > 0),
        "mixed_versions": (ok[["torch", "driver"]].nunique() > 1).any(axis=1),
    }
    flags: dict[int, list[str]] = {key: [] for key in points.index}
    for key, text in zip(ok.obj["key"], ok.obj["flags"], strict=True):
        flags[key] += [flag for flag in text.split(",") if flag != "unsteady"]
    for flag, where in raised.items():
        for key in where.index[where]:
            flags[key].append(flag)
    return pd.Series({key: ",".join(dict.fromkeys(filter(None, each))) for key, each in flags.items()}, dtype="string")


def _with_diagnosis(points: pd.DataFrame, ok: pd.DataFrame) -> pd.DataFrame:
    """Shares come from the trial that was probed, so that noise between repeats is not taken for a cost."""
    found = split.diagnose(ok).assign(key=ok["key"]).dropna(subset="bottleneck")
    found = found.drop_duplicates("key").set_index("key").reindex(points.index)
    tflop_per_s = points["step_tflop"] * points["steps_per_s"]
    return points.assign(
        bottleneck=found["bottleneck"].astype("string"),
        **{f"{part}_ms": found[part] * points["step_ms"] for part in split.PARTS},
        ceiling_samples_per_s=found["headroom"] * points["samples_per_s"],
        input_cause=found["input_cause"].astype("string"),
        workers_needed=found["workers_needed"],
        tflop_per_s=tflop_per_s,
        matmul_fraction=tflop_per_s / points["matmul_tflop_per_s"],
    )


def _with_pauses(points: pd.DataFrame) -> pd.DataFrame:
    whole_ms = points["step_ms"] + points[list(runs.PAUSES)].sum(axis=1, min_count=1)
    return points.assign(
        overall_samples_per_s=points["samples_per_s"] * points["step_ms"] / whole_ms,
        validation_share=points["validation_ms"] / whole_ms,
        checkpoint_share=points["checkpoint_ms"] / whole_ms,
    )


def _with_costs(points: pd.DataFrame, price: float | None) -> pd.DataFrame:
    hours = points["gpus"].astype(float) / points["samples_per_s"] / 3600
    cost = hours * (float("nan") if price is None else price)
    by_speed = hours[sound(points).sort_values("samples_per_s", ascending=False).index]
    return points.assign(
        epoch_s=points["epoch_samples"] / points["samples_per_s"],
        gpu_hours_per_million=1e6 * hours,
        cost_per_million=1e6 * cost,
        cost_per_epoch=points["epoch_samples"] * cost,
        frontier=(by_speed <= by_speed.cummin()).reindex(points.index, fill_value=False),
    )
