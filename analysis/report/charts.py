"""The report's charts, as SVG that needs neither scripts nor a network. Each shows a bounded number of series."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from scalesweep.analysis.diagnosis.flags import sound
from scalesweep.analysis.diagnosis.split import PARTS
from scalesweep.analysis.record.profiles import LANES
from scalesweep.analysis.record.tuning import AS_IT_IS
from scalesweep.analysis.report import digits
from scalesweep.analysis.scale.series import scaling
from scalesweep.analysis.stats.influence import labels, swept
from scalesweep.trainables.vocabulary.axes import BATCH_AXES

_SERIES, _BARS, _SPANS = 6, 12, 600
# Okabe and Ito's, safe for colour blindness.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=_COLOURS),
    "legend.frameon": False,
}


def draw(chart: Callable[[pd.DataFrame], Figure | None], summary: pd.DataFrame) -> str | None:
    """A data URI, or None if the sweep has nothing for this chart. In an <img>, no text in it can act as markup."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        if (figure := chart(summary)) is None:
            return None
        figure.savefig(svg := io.BytesIO(), format="svg", bbox_inches="tight")
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _short(text: str) -> str:
    return "\n".join(textwrap.wrap("".join(c if c.isprintable() else " " for c in text), 64, max_lines=3))


def _doubling_axis(axes: Axes, values: pd.Series, name: str) -> None:
    ticks = sorted(set(values.dropna().astype(int)))
    ticks = ticks[:: -(-len(ticks) // 10)]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel(name)


def _errors(rows: pd.DataFrame, column: str) -> np.ndarray:
    return np.abs(np.array([rows[column] - rows[f"{column}_{end}"] for end in ("low", "high")], float))


def breakdown(summary: pd.DataFrame) -> Figure | None:
    points = summary.dropna(subset="bottleneck")
    if points.empty:
        return None
    # The fastest, then an even sample of the rest down to the slowest.
    spread = np.linspace(_BARS // 2, len(points) - 1, _BARS // 2).astype(int)
    points = points if len(points) <= _BARS else points.iloc[[*range(_BARS // 2), *spread]]
    figure = Figure((6, 0.6 + 0.42 * len(points)))
    axes, left = figure.subplots(), np.zeros(len(points))
    for part in PARTS:
        width = (100 * points[f"{part}_ms"] / points["step_ms"]).fillna(0).to_numpy(float)
        bars = axes.barh(range(len(points)), width, 0.7, left, label=part)
        left = left + width
    axes.set_yticks(range(len(points)), [_short(text) for text in labels(points, swept(summary))])
    axes.invert_yaxis()
    axes.bar_label(bars, [f"{digits.number(rate)} samples/s" for rate in points["samples_per_s"]], padding=4)
    axes.set(xlabel="% of the step", xlim=(0, 100.01))
    axes.legend(ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def before_and_after(seconds: pd.DataFrame) -> Figure | None:
    """A row for each bar, and a column for each part."""
    if seconds.empty:
        return None
    figure = Figure((6, 1.4))
    axes, left = figure.subplots(), np.zeros(len(seconds))
    for part, colour in zip(seconds, [*_COLOURS, "#f0e442", "#000000", "#999999", "#555555"], strict=False):
        if (width := seconds[part].to_numpy(float)).any():
            bars = axes.barh(seconds.index, width, 0.7, left, label=part, color=colour)
            left = left + width
    axes.invert_yaxis()
    axes.bar_label(bars, list(map(digits.duration, left)), padding=4)
    axes.set(xlabel="seconds", xlim=(0, 1.01 * left.max()))
    axes.legend(ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def losses(curves: pd.DataFrame) -> Figure | None:
    if curves.empty:
        return None
    figure = Figure((6, 3.2))
    axes = figure.subplots()
    for _, curve in curves.groupby("trial", sort=False):
        settings, seed = curve.iloc[0][["settings", "seed"]]
        colour = "0.75" if seed else "0.2" if settings == AS_IT_IS else None
        label = _short(f"{settings}, seed {seed}")
        axes.plot(curve["step"], curve["loss"], color=colour, linewidth=1, zorder=1 if colour else 2, label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def timeline(events: pd.DataFrame) -> Figure | None:
    if events.empty:
        return None
    lanes = [lane for lane in LANES if lane in set(events["cat"])]
    figure = Figure((10, 0.5 + 0.6 * len(lanes)))
    axes, end = figure.subplots(), (events["ts"] + events["dur"]).max()
    for at, lane in enumerate(lanes):
        spans = events[events["cat"] == lane].nlargest(_SPANS, "dur")
        colours = [_COLOURS[number % len(_COLOURS)] for number in pd.factorize(spans["name"])[0]]
        axes.broken_barh(spans[["ts", "dur"]].to_numpy() / 1000, (at - 0.4, 0.8), facecolors=colours, alpha=0.6)
        for name, start, length in spans[["name", "ts", "dur"]].to_numpy():
            if (letters := int(130 * length / end)) > 8:
                axes.text((start + length / 2) / 1000, at, _short(name[-letters:]), ha="center", va="center", size=7)
    axes.set_yticks(range(len(lanes)), lanes)
    axes.invert_yaxis()
    axes.set_xlabel("ms")
    return figure


def scaling_curves(summary: pd.DataFrame) -> Figure | None:
    long = scaling(summary)
    long = long[long.groupby(["scaling", "series"])["gpus"].transform("nunique") > 1]
    if long.empty:
        return None
    kinds = long.groupby("scaling")
    figure = Figure((10, 3.2))
    for axes, (kind, rows) in zip(figure.subplots(1, len(kinds), squeeze=False)[0], kinds, strict=True):
        for number, name in enumerate(rows.groupby("series")["samples_per_s"].max().nlargest(_SERIES).index):
            line = rows[rows["series"] == name]
            gpus, rates = line["gpus"].to_numpy(float), line["samples_per_s"].to_numpy(float)
            axes.errorbar(
                gpus, rates, _errors(line, "samples_per_s"), marker="o", color=f"C{number}", label=_short(name)
            )
            axes.plot(gpus, rates[0] * gpus / gpus[0], ":", color=f"C{number}")
        axes.set_xticks(sorted(set(rows["gpus"])))
        axes.set_xlabel("CPU ranks" if summary["device"].iloc[0] == "cpu" else "GPUs")
        axes.set(title=f"{kind} scaling (dotted: ideal)", ylabel="samples/s", ylim=(0, None))
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.18))
    return figure


def batch_curves(summary: pd.DataFrame) -> Figure | None:
    tried = summary[summary["status"].isin(["ok", "oom"])].dropna(subset="batch_per_gpu")
    others = [name for name in swept(summary) if name not in BATCH_AXES]
    tried = tried.assign(line=labels(tried, others) if others else "all points").sort_values("batch_per_gpu")
    tried = tried[tried.groupby("line")["batch_per_gpu"].transform("nunique") > 1]
    if not (tried["status"] == "ok").any():
        return None
    figure = Figure((10, 3.2))
    speed, memory = figure.subplots(1, 2)
    for number, name in enumerate(tried.groupby("line")["samples_per_s"].max().dropna().nlargest(_SERIES).index):
        rows = tried[tried["line"] == name]
        line, full = rows[rows["status"] == "ok"], rows[rows["status"] == "oom"]
        batch, style = line["batch_per_gpu"].to_numpy(float), {"marker": "o", "color": f"C{number}"}
        speed.errorbar(batch, line["samples_per_s"], _errors(line, "samples_per_s"), label=_short(name), **style)
        memory.plot(batch, line["peak_memory_gib"], **style)
        if len(full):
            edge = full["batch_per_gpu"].min() * (1 + 0.015 * number)  # nudged, so that equal edges all show
            for axes in (speed, memory):
                axes.axvline(edge, linestyle="--", color=f"C{number}")
    if (capacity := tried["card_memory_gib"].max()) > 0:
        memory.axhline(capacity, color="grey", linewidth=1)
    highest = np.nanmax([tried["peak_memory_gib"].max(), capacity, 0.01])
    memory.set(ylabel="peak GiB", ylim=(0, 1.15 * highest), title="memory (dashed: first batch out of memory)")
    speed.set(ylabel="samples/s", ylim=(0, None), title="throughput")
    for axes in (speed, memory):
        _doubling_axis(axes, tried["batch_per_gpu"], "batch per GPU")
    speed.legend(loc="upper left", bbox_to_anchor=(0, -0.18))
    return figure


def frontier(summary: pd.DataFrame) -> Figure | None:
    points = sound(summary)
    if points["gpus"].nunique() < 2:
        return None
    priced = points["cost_per_million"].notna().any()
    column, best = "cost_per_million" if priced else "gpu_hours_per_million", points[points["frontier"]]
    figure = Figure((7, 3.2))
    axes = figure.subplots()
    axes.plot(points["samples_per_s"], points[column], ".", color="grey", alpha=0.5, label="other points")
    axes.plot(best["samples_per_s"], best[column], "o-", label="none is both faster and cheaper")
    for row in best.drop_duplicates("gpus").itertuples():
        axes.annotate(
            f"gpus={row.gpus}", (row.samples_per_s, getattr(row, column)), (4, -12), textcoords="offset points"
        )
    hours = "CPU rank hours" if points["device"].iloc[0] == "cpu" else "GPU hours"
    axes.set(xlabel="samples/s", ylabel=f"{'cost' if priced else hours} per million samples")
    axes.set_ylim(0, min(points[column].max(), 4 * best[column].max()) * 1.05)
    axes.legend()
    return figure
