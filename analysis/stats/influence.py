"""What each axis does to the rate, from pairs of points that differ in it alone."""

from typing import Any

import numpy as np
import pandas as pd

from scalesweep.analysis.diagnosis.flags import sound
from scalesweep.analysis.record.schema import setting_names
from scalesweep.analysis.stats import intervals
from scalesweep.trainables.vocabulary.axes import BATCH_AXES, ENV, PARAM, label, spell

_COLUMNS = ["axis", "value", "against", "pairs", "ratio", "ratio_low", "ratio_high", "verdict", "depends_on", "detail"]
_INTERACTION = 1.05  # effects closer than this are not worth telling apart, however certain


def swept(summary: pd.DataFrame, skipped: bool = False) -> list[str]:
    """The settings that differ between points, less those that only follow from others."""
    summary = summary if skipped else summary[summary["status"] != "skipped"]
    names = [
        name
        for name in (*setting_names(summary.columns), "card")
        if summary[name].nunique(dropna=not name.startswith((PARAM, ENV))) > 1
    ]
    kinds = set(summary["scaling"])
    follows = ["card"] if "accelerator" in names else []
    if kinds == {"strong"}:
        follows.append("batch_per_gpu")
    elif kinds == {"weak"} or "gpus" not in names:
        follows.append("global_batch")
    if not summary.groupby("gpus")["nodes"].nunique().max() > 1:
        follows.append("nodes")
    return [name for name in names if name not in follows]


def settings_of(point: Any, names: list[str]) -> dict[str, Any]:
    return {name: None if pd.isna(point[name]) else point[name] for name in names}


def labels(points: pd.DataFrame, names: list[str]) -> list[str]:
    rows = points[names].to_dict("records") if names else [{}] * len(points)
    return [label(settings_of(row, names)) or "the only point" for row in rows]


def effects(summary: pd.DataFrame) -> pd.DataFrame:
    """Each axis's values against its lowest, or its default: the geometric mean ratio of the rates.

    `verdict` is faster, slower, tie (within noise) or unsure (single repeats). `depends_on` names the other axis that
    changes the effect most, if one does beyond noise. GPU counts are left to `scaling`.
    """
    points, names = sound(summary).reset_index(drop=True), swept(summary)
    rates = points[["samples_per_s", "samples_per_s_sd", "repeats"]].astype(float).to_records(index=False)
    text = points[names].astype(object).map(lambda value: spell(None if pd.isna(value) else value))
    words, rows = {name: text[name].to_numpy(str) for name in names}, []
    for axis in names:
        if axis == "gpus" or (axis == "global_batch" and "batch_per_gpu" in names):
            continue
        others = [name for name in names if name != axis and not (axis in BATCH_AXES and name in BATCH_AXES)]
        keys = pd.Series(list(text[others].itertuples(index=False)) if others else 0, points.index)
        values = list(dict.fromkeys(text[axis][points[axis].sort_values().index]))
        values.sort(key=lambda value: {"default": 0, "fp32": 1, "loader": 0, "ddp": 0}.get(value, 2))
        places = dict(list(keys.groupby(text[axis])))
        against = {key: at for at, key in places[values[0]].items()} if values else {}
        for value in values[1:]:
            pairs = [(at, against[key]) for at, key in places[value].items() if key in against]
            if pairs:
                top, bottom = np.array(pairs).T
                mean = intervals.mean_ratio(rates[top], rates[bottom])
                dependence = _dependence(rates[top], rates[bottom], {name: words[name][top] for name in others})
                rows.append((axis, value, values[0], len(pairs), *mean, verdict(*mean[1:]), *dependence))
    return pd.DataFrame(rows, columns=_COLUMNS)


def verdict(low: float, high: float) -> str:
    return "unsure" if np.isnan(low) else "faster" if low > 1 else "slower" if high < 1 else "tie"


def _dependence(top: Any, bottom: Any, others: dict[str, np.ndarray]) -> tuple[str | None, str | None]:
    widest = _INTERACTION
    found: tuple[str | None, str | None] = None, None
    for name, values in others.items():
        groups = {value: values == value for value in np.unique(values)}
        means = sorted((*intervals.mean_ratio(top[at], bottom[at]), value) for value, at in groups.items())
        (least, _, least_high, least_at), (most, most_low, _, most_at) = means[0], means[-1]
        if most / least > widest and most_low > least_high:
            detail = f"{least:.2f}x at {label({name: least_at})}, {most:.2f}x at {label({name: most_at})}"
            widest, found = most / least, (name, detail)
    return found
