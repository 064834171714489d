"""The tables that the terminal and the page share, as frames of text."""

import pandas as pd

from scalesweep.analysis.report import digits
from scalesweep.analysis.stats.influence import effects, labels, settings_of, swept
from scalesweep.trainables.vocabulary.axes import PARAM, spell


def ranking(summary: pd.DataFrame) -> pd.DataFrame:
    """The measured points, fastest first. Columns with nothing to say are left out."""
    points, names = summary[summary["status"] == "ok"], swept(summary)
    rows = points.to_dict("records")
    scales = summary["gpus"].nunique() > 1 and points["gpus"].max() > 1 if len(points) else False
    table = {name.removeprefix(PARAM): [spell(settings_of(row, [name])[name]) for row in rows] for name in names}
    figures = {
        "samples/s": digits.rate,
        "tokens/s": lambda row: digits.number(row["tokens_per_s"]),
        "steps/s": lambda row: digits.number(row["steps_per_s"]),
        "speed-up": lambda row: digits.times(row["speedup"]),
        "efficiency": lambda row: digits.percent(row["efficiency"]),
        "scaling": lambda row: _text(row["speedup_scaling"]) if row["gpus"] > 1 else "",
        "GiB": lambda row: digits.number(row["peak_memory_gib"], 2),
        "limit": lambda row: _text(row["bottleneck"]),
        "flags": lambda row: ",".join(f for f in row["flags"].split(",") if f not in ("single_repeat", "watched")),
    }
    for heading in () if scales else ("speed-up", "efficiency", "scaling"):
        del figures[heading]
    for heading, cell in figures.items():
        if any(cells := [cell(row) for row in rows]):
            table[f"{heading} " if heading in table else heading] = cells  # a parameter may have the same name
    return pd.DataFrame(table, index=points.index)


def _text(value: object) -> str:
    return "" if pd.isna(value) else str(value)


def _and_more(names: pd.Series) -> str:
    return f"{names.iloc[0]} and {len(names) - 1} more" if len(names) > 1 else str(names.iloc[0])


def failures(summary: pd.DataFrame) -> pd.DataFrame:
    """The points without a figure, those with the same reason together."""
    points = summary[summary["status"] != "ok"].assign(label=lambda frame: labels(frame, swept(summary, True)))
    points = points.sort_values("search_samples_per_s", ascending=False, kind="stable").fillna({"error": ""})
    kinds = points["error"].str.replace(r"\d[\d.]*( [KMG]iB| bytes)?", "", regex=True)
    kinds = kinds.where(points["status"].isin(["oom", "pruned"]), points["error"])  # these differ in figures alone
    rows = [
        (status, _and_more(group["label"]), group["error"].iloc[0])
        for (status, _), group in points.groupby(["status", kinds], sort=False)
    ]
    rows.sort(key=lambda row: row[0] in ("skipped", "pruned"))
    return pd.DataFrame(rows, columns=["status", "points", "reason"])


def axis_effects(summary: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (
            f"{row.axis.removeprefix(PARAM)}: {row.value} against {row.against}",
            digits.times(row.ratio, row.ratio_low, row.ratio_high),
            row.verdict,
            _text(row.detail),
        )
        for row in effects(summary).itertuples()
    ]
    return pd.DataFrame(rows, columns=["change", "rate", "verdict", "depends on"])


def matched(compared: pd.DataFrame) -> pd.DataFrame:
    """A comparison, the worst ratio first."""
    rows = [
        (
            row.settings,
            digits.number(row.samples_per_s_a),
            digits.number(row.samples_per_s_b),
            digits.times(row.ratio, row.ratio_low, row.ratio_high),
            row.verdict,
            f"{row.changed} {row.changed_ms:+.3g} ms" if row.verdict != "tie" and _text(row.changed) else "",
        )
        for row in compared.sort_values("ratio", na_position="first").itertuples()
    ]
    return pd.DataFrame(rows, columns=["point", "A samples/s", "B samples/s", "B/A", "verdict", "changed most"])
