"""Strong and weak scaling: the same settings on more and more GPUs."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from scalesweep.analysis.record.schema import setting_names
from scalesweep.analysis.stats import intervals
from scalesweep.trainables.vocabulary.axes import AXES, BATCH_AXES, label

HELD = {"strong": "global_batch", "weak": "batch_per_gpu"}
GAINS = ["baseline_gpus", "speedup", "speedup_low", "speedup_high", "efficiency", "efficiency_low", "efficiency_high"]
_RATES = ["samples_per_s", "samples_per_s_low", "samples_per_s_high", "steps_per_s"]
MOST_EFFICIENT = 1.15  # caches may explain a little over 100%, and noise a little more
WORTHWHILE = 0.5  # of the ideal gain, for added GPUs to be paying


def scaling(summary: pd.DataFrame) -> pd.DataFrame:
    """A row for each point in each scaling series that it belongs to.

    `speedup` and `efficiency` are against the series' fewest GPUs. `worthwhile_gpus` is the count past which added
    GPUs gave less than half of what they ideally would. The index is the summary's.
    """
    points = summary[(summary["status"] == "ok") & ~summary["flags"].str.contains("shared_card")]
    others = [name for name in setting_names(points.columns) if name not in ("gpus", "nodes", *BATCH_AXES)]
    others += ["card", "sweep"]
    shown = [name for name in others if points[name].nunique(dropna=name in AXES) > 1]
    solo = [name for name in others if name not in AXES or AXES[name].matters({"gpus": 1})]
    needed = points[[*others, "gpus", "nodes", *BATCH_AXES, "scaling", "samples_per_s"]]
    rows = needed.astype(object).where(needed.notna(), None).to_dict("records")

    members: list[tuple[int, int, str, str, int]] = []
    for kind, held in HELD.items():
        groups: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
        singles: dict[tuple[Any, ...], int] = {}
        for at, row in enumerate(rows):
            if row["gpus"] == 1:  # one GPU has no strategy, so it starts the series of each
                singles[tuple(row[name] for name in (held, *solo))] = at
            else:
                groups[tuple(row[name] for name in (held, *others))].append(at)
        found = []
        for group in groups.values():
            if any(rows[at]["scaling"] in (kind, "both") for at in group):
                single = singles.get(tuple(rows[group[0]][name] for name in (held, *solo)))
                found.append(group if single is None else [single, *group])
        used = {group[0] for group in found}
        found += [[at] for at in singles.values() if at not in used and rows[at]["scaling"] in (kind, "both")]
        for group in found:
            group.sort(key=lambda at: (rows[at]["gpus"], rows[at]["nodes"] or 1))
            name = label({name: rows[group[-1]][name] for name in (held, *shown)})
            members += [(at, group[0], kind, name, worthwhile([rows[at] for at in group])) for at in group]

    own, base, kinds, names, enough = (list(column) for column in zip(*members, strict=True)) if members else [[]] * 5
    top, bottom = points.iloc[own], points.iloc[base]
    gains = [np.where(np.equal(own, base), 1.0, value) for value in intervals.ratio(top, bottom)]
    growth = top["gpus"].to_numpy(float) / bottom["gpus"].to_numpy(float)
    values = [bottom["gpus"].to_numpy(float), *gains, *(gain / growth for gain in gains)]
    return top[["point", "gpus", "nodes", *BATCH_AXES, *_RATES]].assign(
        series=names, scaling=kinds, **dict(zip(GAINS, values, strict=True)), worthwhile_gpus=enough
    )


def worthwhile(rows: list[dict[Any, Any]]) -> int:
    best = rows[0]
    for row in rows[1:]:
        ideal = row["gpus"] / best["gpus"] - 1
        if ideal and (row["samples_per_s"] / best["samples_per_s"] - 1) / ideal >= WORTHWHILE:
            best = row
    return int(best["gpus"])


def own_gains(summary: pd.DataFrame) -> pd.DataFrame:
    """One speed-up per point: from a series that the point was asked for in, and strong before weak."""
    long = scaling(summary)
    asked = summary["scaling"].reindex(long.index).to_numpy()
    long = long[(asked == "both") | (asked == long["scaling"].to_numpy())]
    long = long.iloc[np.argsort((long["baseline_gpus"] == long["gpus"]).to_numpy(bool), kind="stable")]
    return long.loc[~long.index.duplicated(), [*GAINS, "scaling"]].rename(columns={"scaling": "speedup_scaling"})
