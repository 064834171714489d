"""Two sweeps, point by point."""

import pandas as pd

from scalesweep.analysis.diagnosis.flags import DISTURBED, sound
from scalesweep.analysis.diagnosis.split import PARTS
from scalesweep.analysis.record.schema import ENVIRONMENT, setting_names
from scalesweep.analysis.stats import intervals
from scalesweep.analysis.stats.influence import labels, swept, verdict
from scalesweep.trainables.vocabulary.axes import AXES
from scalesweep.trainables.vocabulary.errors import InputError

_SAMPLING = 0.2  # of a step: over three standard errors of the difference between two shares from 160 samples
_BLAME = {
    "input": "the loader or its disk",
    "transfer": "the link to the card",
    "host": "the host's CPU",
    "compute": "the card or its kernels",
    "communication": "the link between GPUs",
}


def compare(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """The points of two summaries that have the same settings, and B's rate over A's.

    The intervals hold together at 95%, so a sweep and its twin differ nowhere 19 times in 20, whatever their size.
    `verdict` is faster, slower, tie, unsure (single repeats) or broken (sound in A; out of memory, failed or unsound
    in B). `changed` is the part of the step that moved most, by `changed_ms`. A point is `disturbed` if other
    processes took the cores on either side.
    """
    names = [name for name in setting_names(a.columns) if name in b and name not in ("accelerator", "nodes")]
    # One side may come from a release that did not observe an axis.
    names = [name for name in names if name not in AXES or (a[name].notna().any() and b[name].notna().any())]
    for extra in ("nodes", "card"):  # these count only where a sweep itself varies them
        if any(side.duplicated(names).any() and side[extra].nunique() > 1 for side in (a, b)):
            names.append(extra)
    left, right = (
        side.set_axis(labels(side, names)) for side in (sound(a), b[~b["status"].isin(["skipped", "pruned"])])
    )
    if left.index.has_duplicates or right.index.has_duplicates:
        raise InputError("One sweep varies a parameter that the other lacks. Give both the same params.")
    shared = left.index.intersection(right.index, sort=False)
    if shared.empty:
        raise InputError("The sweeps share no measured point. Run the same sweep file on both sides.")
    left, right = left.loc[shared], right.loc[shared]

    ratio, low, high = intervals.ratio(right, left, jointly=True)
    moved = pd.DataFrame({part: right[f"{part}_ms"] - left[f"{part}_ms"] for part in PARTS})
    changed = moved.abs().fillna(-1).idxmax(axis=1)
    working = shared.isin(sound(right).index)
    return pd.DataFrame(
        {
            "settings": labels(left, swept(left)),
            "samples_per_s_a": left["samples_per_s"],
            "samples_per_s_b": right["samples_per_s"],
            "ratio": ratio,
            "ratio_low": low,
            "ratio_high": high,
            "verdict": [verdict(*ends) if ok else "broken" for *ends, ok in zip(low, high, working, strict=True)],
            "disturbed": (left["flags"] + "," + right["flags"]).str.contains(DISTURBED).astype(bool),
            "changed": changed.where(moved.notna().any(axis=1)),
            "changed_ms": [moved.at[key, part] for key, part in changed.items()],
            "point_a": left["point"],
            "point_b": right["point"],
        }
    ).reset_index(drop=True)


def slower_lines(compared: pd.DataFrame, a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """The lines that cost B more than they did A, given the content of two lines.parquet.

    A line is known by its file and text, since an edit moves its number. It must have grown by more than sampling can
    err, and by more than the rest of the step: a slower host is no line's fault. Points that tie have no such lines.
    """

    def by_line(lines: pd.DataFrame) -> pd.DataFrame:
        keys = ["point", "file", "code"]
        ranks = (
            lines.fillna({"file": "", "code": ""}).groupby([*keys, "rank"]).agg(ms=("ms", "sum"), line=("line", "max"))
        )
        return ranks.groupby(keys).max()

    old, new, rows = by_line(a), by_line(b), []
    for point in compared[compared["verdict"].isin(["slower", "unsure"])].itertuples():
        if point.point_a not in old.index or point.point_b not in new.index:
            continue
        before, after = old.loc[point.point_a, "ms"], new.loc[point.point_b]
        if before.sum() >= after["ms"].sum():
            continue
        for (file, code), ms, line in after.itertuples():
            was = before.get((file, code), 0.0)
            drift = max(1, (after["ms"].sum() - ms) / max(before.sum() - was, _SAMPLING * before.sum()))
            if file and ms - was * drift > _SAMPLING * after["ms"].sum():
                rows.append((point.settings, file, line, code, was, ms))
    found = pd.DataFrame(rows, columns=["settings", "file", "line", "code", "ms_a", "ms_b"])
    return found.sort_values("ms_b", ascending=False)


def conclusion(compared: pd.DataFrame) -> str:
    counts = compared["verdict"].value_counts()
    words = {"tie": "tied", "unsure": "without an interval", "broken": "no longer working"}
    text = f"Of {len(compared)} matched points, B has " + ", ".join(f"{n} {words.get(v, v)}" for v, n in counts.items())
    differing = compared[compared["verdict"].isin(["faster", "slower"])].dropna(subset="changed")
    if differing.empty:
        return f"{text}."
    part = differing["changed"].mode()[0]
    return f"{text}. What changed most often is {part}: look at {_BLAME[part]}."


def differences(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """What differs in the two environments."""
    rows = [
        (name, *(", ".join(map(str, sorted(side[name].dropna().unique()))) for side in (a, b)))
        for name in ("device", *ENVIRONMENT)
    ]
    return pd.DataFrame([row for row in rows if row[1] != row[2]], columns=["differs", "A", "B"])


def gate(compared: pd.DataFrame, below: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The points that broke or are surely below the ratio, and those of which it cannot be told."""
    if (compared["verdict"] == "unsure").any():
        raise InputError("--fail-below needs intervals, and some points have one repeat. Run both with repeats: 3.")
    is_broken, is_quiet = compared["verdict"] == "broken", ~compared["disturbed"]
    fails = is_broken | (is_quiet & (compared["ratio_high"] < below))
    return compared[fails], compared[~fails & ~(is_quiet & (compared["ratio_low"] >= below))]
