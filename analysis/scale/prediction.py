"""Rates on GPU counts that were not run, from a sweep's own steps."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar

from scalesweep.analysis.diagnosis.flags import sound
from scalesweep.analysis.record.schema import setting_names
from scalesweep.analysis.scale import trend
from scalesweep.analysis.scale.links import MIB, Links, resolve
from scalesweep.analysis.scale.series import worthwhile
from scalesweep.analysis.scale.step import Estimate, Step, estimate, usual_buckets
from scalesweep.analysis.stats import runs
from scalesweep.trainables.vocabulary.axes import BATCH_AXES
from scalesweep.trainables.vocabulary.errors import InputError

COLUMNS = ["gpus", "samples_per_s", "samples_per_s_low", "samples_per_s_high", "predicted", "nodes", "limit"]
_GPUS_PER_NODE, _MOST_GPUS = 8, 2**20
_CORRECTED_DOUBT = 1.3


def number(point: Any, name: str, otherwise: float = 0) -> float:
    return otherwise if pd.isna(value := point.get(name)) else float(value)


def _step_of(point: Any) -> Step:
    seconds, input_s = point["step_ms"] / 1000, number(point, "input_ms") / 1000
    ready, passes, workers = seconds - input_s, number(point, "accumulate", 1), number(point, "workers")
    loading_s = 0 if number(point, "gpu_images") else number(point, "load_ms") / 1000
    if isinstance(point.get("buckets"), str):
        buckets = tuple((mib * MIB, ms / 1000) for mib, ms in json.loads(point["buckets"]))
    else:
        buckets = usual_buckets(point["gradient_mib"] * MIB, ready / passes)
    core_s = number(point, "busy_cores") * seconds or number(point, "load_cpu_ms") / 1000
    step = Step(ready, buckets, core_seconds=core_s, norm_exchanges=int(2 * passes * number(point, "synced_norms")))
    waits = number(point, "wait_ms", math.inf) - number(point, "restart_ms") > 0.05 * point["step_ms"]
    if workers and waits and input_s > 0.1 * seconds:  # else it is restarts, or work that the loader causes elsewhere
        return replace(step, loader=seconds)
    return replace(step, serial_input=input_s, loader=min(seconds, loading_s / workers) if workers else 0)


def _scaled(step: Step, samples: float, compute: float) -> Step:
    """With so many times the samples, and the compute."""
    loading = {name: getattr(step, name) * samples for name in ("serial_input", "loader", "core_seconds")}
    buckets = tuple((size, lead * compute) for size, lead in step.buckets)
    return replace(step, ready=step.ready * compute, buckets=buckets, **loading)


@dataclass(frozen=True)
class Model:
    base: Any  # the one-GPU point
    batches: dict[float, Step]  # the same settings at each batch, as a share of the base's
    links: Links
    gpus_per_node: int
    cores_per_node: float

    def steps_at(self, share: float) -> list[Step]:
        """The likeliest, and outside the measured batches also the fastest and the slowest that it could be."""
        shares = sorted(self.batches)
        near = min(shares, key=lambda each: abs(math.log(each / share)))
        step, ratio, readies = self.batches[near], share / near, [self.batches[each].ready for each in shares]
        if share >= shares[0]:
            return [_scaled(step, ratio, float(np.interp(share, shares, readies)) / step.ready)]
        if len(shares) > 1:
            fixed = 1 - near * (readies[1] - readies[0]) / (shares[1] - shares[0]) / step.ready
        else:  # Python's work hides behind the kernels until they are shorter
            fixed = 4 * number(self.base, "host_ms") / 1000 / step.ready
        likely = ratio + (1 - ratio) * float(np.clip(fixed, 0, 1))
        return [_scaled(step, ratio, compute) for compute in (likely, ratio, 1)]

    def at(self, gpus: int, nodes: int, strong: bool) -> Estimate:
        steps = self.steps_at(1 / gpus if strong else 1)
        found = [estimate(step, self.links, gpus, nodes, self.cores_per_node) for step in steps]
        return found[0]._replace(low=min(each.low for each in found), high=max(each.high for each in found))

    def with_ready(self, seconds: float) -> "Model":
        """With a step that takes so long on batches that are at hand."""
        return replace(self, batches={1.0: _scaled(self.batches[1], 1, seconds / self.batches[1].ready)})

    def corrected(self, measured: pd.DataFrame, strong: bool) -> "Model":
        """With the speed of each link that explains the measured points best."""
        model = self
        for place, rows in measured.groupby(np.where(measured["nodes"] > 1, "between", "within")):
            if link := getattr(model.links, str(place)):
                model = model._with_speed(str(place), link, rows, strong)
        return model

    def _with_speed(self, place: str, link: Any, rows: pd.DataFrame, strong: bool) -> "Model":
        name = link.name if "(" in link.name else f"{link.name} (corrected by the sweep's own points)"

        def changed(log_factor: float, **more: Any) -> Model:
            rates = {size: rate * math.exp(log_factor) for size, rate in link.bytes_per_s.items()}
            update = {place: link.model_copy(update={"bytes_per_s": rates, "name": name} | more)}
            return replace(self, links=self.links.model_copy(update=update))

        def misfit(log_factor: float) -> float:
            seconds = [
                changed(log_factor).at(int(row.gpus), int(row.nodes), strong).seconds for row in rows.itertuples()
            ]
            errors = np.log(1000 * np.array(seconds) / rows["step_ms"].to_numpy(float)) / 0.03
            return float((errors**2).sum() + (log_factor / math.log(max(link.doubt, 1.5))) ** 2)

        rough = min(np.arange(-7, 7, 0.5), key=misfit)
        best = minimize_scalar(misfit, bounds=(rough - 0.5, rough + 0.5), method="bounded").x
        is_telling = misfit(best + 0.3) + misfit(best - 0.3) - 2 * misfit(best) > 4  # a hidden exchange tells nothing
        doubt = min(link.doubt, _CORRECTED_DOUBT) if is_telling else link.doubt
        return changed(best, doubt=doubt)


def model_of(
    base: Any,
    others: pd.DataFrame,
    links: Any = None,
    gpus_per_node: int | None = None,
    cores_per_node: float | None = None,
    card: str | None = None,
) -> Model:
    """`others` are points of the same settings."""
    known = resolve(links, card or str(base.get("card", "")))
    batches = {1.0: _step_of(base)}
    if "global_batch" in others:
        for _, point in others[others["gpus"] == 1].dropna(subset="gradient_mib").iterrows():
            batches.setdefault(point["global_batch"] / base["global_batch"], _step_of(point))
    spanning = others[others["nodes"] > 1]
    seen = (spanning["gpus"] / spanning["nodes"]).max() if len(spanning) else None
    per_node = gpus_per_node or seen or known.gpus_per_node or max([_GPUS_PER_NODE, *others["gpus"]])
    cores = cores_per_node or known.cores_per_node or number(base, "cores", math.inf)
    return Model(base, batches, known, int(per_node), cores)


def _series(model: Model, measured: pd.DataFrame, counts: Sequence[int], strong: bool) -> tuple[Model, pd.DataFrame]:
    """`measured` is the series, from one GPU up."""
    model, rows = model.corrected(measured[measured["gpus"] > 1], strong), []
    samples = model.base["samples_per_s"] * model.base["step_ms"] / 1000
    for count in counts:
        below = measured[measured["gpus"] <= count].iloc[-1]
        rate = below["samples_per_s"]
        low, high = (number(below, f"samples_per_s_{end}", math.nan) / rate for end in ("low", "high"))
        if below["gpus"] == count:
            rows.append((count, rate, rate * low, rate * high, False, int(below["nodes"]), below.get("bottleneck")))
            continue
        nodes = math.ceil(count / model.gpus_per_node)
        found = model.at(count, nodes, strong)
        unexplained = below["step_ms"] / 1000 / model.at(int(below["gpus"]), int(below["nodes"]), strong).seconds
        rate = samples * (1 if strong else count) / found.seconds / unexplained
        down = np.hypot(math.log(found.high / found.seconds), np.nan_to_num(high - 1))
        up = np.hypot(math.log(found.seconds / found.low), np.nan_to_num(high - 1))
        own = model.base.get("bottleneck")
        limit = (
            own if found.limit == "compute" and isinstance(own, str) and own in ("host", "transfer") else found.limit
        )
        rows.append((count, rate, rate / math.exp(down), rate * math.exp(up), True, nodes, limit))
    return model, pd.DataFrame(rows, columns=COLUMNS)


def counts_of(gpus: Iterable[int]) -> list[int]:
    counts = list(gpus)
    if any(not 1 <= count <= _MOST_GPUS or count != int(count) for count in counts):
        raise InputError(f"gpus must be whole numbers from 1 to {_MOST_GPUS:,}, not {counts}.")
    return list(map(int, counts))


def predict(
    frame: pd.DataFrame,
    gpus: Iterable[int],
    gpus_per_node: int | None = None,
    *,
    links: Links | str | os.PathLike[str] | None = None,
    cores_per_node: float | None = None,
) -> pd.DataFrame:
    """Predicts one scaling series at other GPU counts.

    Args:
        frame: one series of a summary. If it has no one-GPU row with `step_ms` and `gradient_mib`, there is no step
            to model, and its `gpus` and `samples_per_s` are only extended along their trend.
        gpus: the counts to predict.
        gpus_per_node, links, cores_per_node: as for `scalesweep predict`.

    Returns:
        `gpus`, `samples_per_s`, `samples_per_s_low`, `samples_per_s_high`, and `predicted`, which is False only for
        a count that the series measured. A modelled step also gives `nodes` and `limit`.
    """
    series, counts = trend.one_series(frame), counts_of(gpus)
    series["nodes"] = series["nodes"].astype(float).fillna(1) if "nodes" in series else 1
    base = series.iloc[0]
    if base["gpus"] > 1 or pd.isna(base.get("gradient_mib")) or series.get("step_ms", pd.Series([None])).isna().any():
        return trend.extend(series, counts, gpus_per_node)
    strong = "global_batch" in series and len(series) > 1 and series["global_batch"].nunique() == 1
    return _series(model_of(base, series, links, gpus_per_node, cores_per_node), series, counts, strong)[1]


def forecast(
    summary: pd.DataFrame,
    gpus: Iterable[int],
    price_per_gpu_hour: float | None = None,
    gpus_per_node: int | None = None,
    links: Links | str | None = None,
    cores_per_node: float | None = None,
    length: runs.Length | None = None,
) -> tuple[Model, pd.DataFrame]:
    """Weak and strong scaling of a sweep's fastest one-GPU point. Each count's run trains on as many samples."""
    points, counts = sound(summary), sorted({1, *counts_of(gpus)})
    singles = points[points["gpus"] == 1].dropna(subset="gradient_mib")
    if singles.empty:
        raise InputError("A prediction starts from a step on one GPU, and the sweep has none. Add 1 to grid.gpus.")
    base, kin = singles.iloc[0], points[(points["gpus"] == 1) | (points["strategy"].fillna("ddp") == "ddp")]
    for name in {*setting_names(points.columns), "card"} - {"gpus", "nodes", "strategy", *BATCH_AXES}:
        if pd.notna(base[name]) and name != "sync_batchnorm":
            kin = kin[(kin[name] == base[name]).fillna(False)]
    kin = kin.astype({"gpus": int, "nodes": int}).sort_values(["gpus", "nodes"], kind="stable")
    model, frames = model_of(base, kin, links, gpus_per_node, cores_per_node), []
    for kind, held in {"weak": "batch_per_gpu", "strong": "global_batch"}.items():
        measured = kin[kin[held] == base[held]].drop_duplicates("gpus")
        fitting = [count for count in counts if kind == "weak" or base["batch_per_gpu"] % count == 0]
        model, rows = _series(model, measured, fitting, kind == "strong")
        frames.append(rows.assign(scaling=kind, worthwhile_gpus=worthwhile(rows.to_dict("records"))))
    rows = pd.concat(frames, ignore_index=True)
    epoch_s = base["epoch_samples"] / rows["samples_per_s"]
    run_s = runs.seconds(base, length := length or runs.Length())
    run_s = run_s - length.steps_of(base) * base["step_ms"] / 1000 * (1 - base["samples_per_s"] / rows["samples_per_s"])
    return model, rows.assign(
        run_s=run_s,
        run_cost=rows["gpus"] * run_s / 3600 * (price_per_gpu_hour or math.nan),
        point=base["point"],
        efficiency=rows["samples_per_s"] / rows["gpus"] / base["samples_per_s"],
        epoch_s=epoch_s,
        gpu_hours_per_epoch=rows["gpus"] * epoch_s / 3600,
        cost_per_epoch=rows["gpus"] * epoch_s / 3600 * (price_per_gpu_hour or math.nan),
    )
