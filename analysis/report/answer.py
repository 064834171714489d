"""The answer in words: the best settings, how sure that is, what limits them, and what to try next."""

import math
from typing import Any

import pandas as pd

from scalesweep.analysis.diagnosis import remedies
from scalesweep.analysis.diagnosis.flags import DISTURBED, SEARCH, has, sound
from scalesweep.analysis.diagnosis.split import PARTS
from scalesweep.analysis.record.store import Manifest
from scalesweep.analysis.report import digits, run
from scalesweep.analysis.report.findings import Focus
from scalesweep.analysis.scale.series import MOST_EFFICIENT, WORTHWHILE, scaling
from scalesweep.analysis.stats import intervals, runs
from scalesweep.analysis.stats.influence import labels, swept
from scalesweep.trainables.vocabulary.axes import AXES, BATCH_AXES, effect, spell

_CAUSES = {"storage": "waiting for storage", "decoding": "decoding samples", "restarts": "restarting each epoch"}


def _ranked(summary: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    points = sound(summary)
    return points.sort_values("gpu_hours_per_million", kind="stable") if manifest.objective == "cost" else points


def best_point(summary: pd.DataFrame, manifest: Manifest) -> str | None:
    return next(iter(_ranked(summary, manifest)["point"]), None)


def answer(summary: pd.DataFrame, manifest: Manifest, focus: Focus | None = None) -> dict[str, str]:
    """Sentences by heading, in reading order. `focus` is on the best point."""
    points = _ranked(summary, manifest).assign(label=lambda frame: labels(frame, swept(summary)))
    if points.empty:
        return {"No answer": "No point gave a figure to choose by. The reasons are below."}
    by_cost = manifest.objective == "cost"
    best = _plain(points.iloc[0])
    place = "CPU ranks, not GPUs" if best["device"] == "cpu" else best["card"]
    outrun = (summary["status"] == "pruned") & (summary["looks"] > 0)
    searched = bool(outrun.any()) and not has(best, SEARCH)
    found = run.opening(best["run_s"], best, manifest) if best["run_s"] > 0 else {}
    found |= {
        "Cheapest" if by_cost else "Fastest": f"{best['label']}: {_speed(best)} on {place}.",
        "How sure": _searched(best, summary, by_cost) if searched else _certainty(points, by_cost),
    }
    if disturbed := sum(points["flags"].str.contains(DISTURBED)):
        found["Disturbed"] = (
            f"Other processes took the cores at {disturbed} of {len(points)} points, whose rates may be too low. "
            "The same command measures them again."
        )
    for slow in points.dropna(subset="slow_host").head(1).itertuples():
        found["Slow host"] = (
            f"{slow.slow_host} reaches {digits.percent(slow.slow_host_ratio)} of the others' rate at the same points. "
            f"Check it, or leave it out with --set avoid_hosts={slow.slow_host} and a new --out."
        )
    first = points[(points["point"] == manifest.first_point) & ~points["flags"].str.contains(DISTURBED)]
    if len(first) and len(points) > 1 and not has(best, "superlinear"):
        found |= _gain(best, _plain(first.iloc[0]), points, searched)
    found |= with_pauses(best, best["samples_per_s"])
    if best["bottleneck"]:
        found["Limit"] = _limit(best)
    found |= focus.sentences() if focus else {}
    if best["bottleneck"] and (focus is None or focus.findings.empty):
        found["Next"] = _next(best, summary, manifest.scripted)
    if trend := _trend(summary, best["point"]):
        found["Scaling"] = trend
    if manifest.price_per_gpu_hour is not None:
        found["Cost"] = _cost(best, _plain(points.loc[points["cost_per_million"].idxmin()]))
    return found


def _plain(row: pd.Series) -> dict[Any, Any]:
    """Missing figures stay NaN, which compares as false; every other missing value becomes None."""
    plain = {name: value.item() if hasattr(value, "item") else value for name, value in row.items()}
    text = ("bottleneck", "input_cause", "workers_needed")
    return {k: None if v is pd.NA or (k in text and pd.isna(v)) else v for k, v in plain.items()}


def _speed(point: Any) -> str:
    tokens = f" ({digits.number(point['tokens_per_s'])} tokens/s)" if point["tokens_per_s"] > 0 else ""
    epoch = f", {digits.number(point['epoch_s'])} s an epoch," if point["epoch_s"] > 0 else ""
    return f"{digits.rate(point)} samples/s{tokens}{epoch}"


def with_pauses(point: Any, rate: Any) -> dict[str, str]:
    """`rate` is that of the steps, as the answer gives it."""
    whole_ms = point["step_ms"] + runs.pauses_ms(point)
    shares = {name: point[column] / whole_ms for column, name in runs.PAUSES.items()}
    if not (taken := [f"{digits.percent(share)} goes to {name}" for name, share in shares.items() if share >= 0.005]):
        return {}
    overall = digits.number(rate * point["step_ms"] / whole_ms)
    return {"In all": f"You will get {overall} samples/s, since of the time {' and '.join(taken)}."}


def _certainty(points: pd.DataFrame, by_cost: bool) -> str:
    best, rest = points.iloc[0], points.iloc[1:]
    if best["repeats"] < 2:
        return "Not known: one repeat gives no interval. Run again with --set repeats=3."
    if rest.empty:
        return f"The interval is 95%, from {best['repeats']} repeats."
    lead, low, high = intervals.ratio(points.iloc[[0] * len(rest)], rest)
    scale = rest["gpus"].to_numpy(float) / best["gpus"] if by_cost else 1
    lead, low, high = lead * scale, low * scale, high * scale
    if len(ties := rest[low <= 1]):
        more = f" and {len(ties) - 1} more" if len(ties) > 1 else ""
        return f"A tie, within noise, with {ties['label'].iloc[0]}{more}."
    if math.isnan(low[0]):
        return f"{digits.times(lead[0])} the next, {rest['label'].iloc[0]}, which has one repeat and no interval."
    return f"Ahead of the next, {rest['label'].iloc[0]}, by {digits.times(lead[0], low[0], high[0])}."


def _searched(best: Any, summary: pd.DataFrame, by_cost: bool) -> str:
    looks = summary["search_samples_per_s"] / (summary["gpus"].astype(float) if by_cost else 1)
    mine = summary["point"] == best["point"]
    text = f"Chosen by brief looks at {looks.count()} of {len(summary)} points, then measured afresh."
    if looks[mine].isna().all() or looks[~mine].isna().all():
        return text
    second = looks[~mine].idxmax()
    name, ratio = labels(summary.loc[[second]], swept(summary))[0], looks[second] / looks[mine].max()
    return f"{text} In those looks the next, {name}, reached {digits.times(ratio)} of it."


def _gain(best: Any, first: Any, points: pd.DataFrame, searched: bool) -> dict[str, str]:
    def over_first(point: Any) -> str:
        value, low, high = map(float, intervals.ratio(point, first))
        return digits.times(value, low, high) + (", a tie," if low <= 1 <= high else "")

    if best["point"] == first["point"]:
        return {"Gain": "None: the grid's first point is the best."}
    found = {"Gain": f"{over_first(best)} over the grid's first point, {first['label']}."}
    altering = {"batch size": BATCH_AXES[0], "precision": "precision"}
    changed = [name for name, axis in altering.items() if best[axis] != first[axis]]
    if changed:
        found["Caution"] = f"A new {' and '.join(changed)} may change convergence, which was not measured."
    if "batch size" in changed and not searched:  # a search did not look for the best at each batch
        own = _plain(points[points["global_batch"] == first["global_batch"]].iloc[0])
        gain = "the first point itself" if own["point"] == first["point"] else f"{over_first(own)} over the first point"
        found["At your batch"] = f"{own['label']}: {digits.rate(own)} samples/s, {gain}."
    return found


def limit_of(row: pd.Series, rate: Any) -> str | None:
    """`rate` is as the answer gives it, which may rest on fewer of the point's trials."""
    return _limit(point, rate / point["samples_per_s"]) if (point := _plain(row))["bottleneck"] else None


def _limit(point: Any, pace: float = 1) -> str:
    part = point["bottleneck"]
    share = digits.percent(point[f"{part}_ms"] / point["step_ms"])
    text = f"{part}, {share} of a {digits.number(point['step_ms'] / pace)} ms step"
    if part == "input" and point["input_cause"]:
        text += f", mostly {_CAUSES[point['input_cause']]}"
    if part == "compute" and point["matmul_fraction"] > 0:
        achieved, share = digits.number(point["tflop_per_s"]), digits.percent(point["matmul_fraction"])
        text += f", at {achieved} TFLOP/s, {share} of the card's matmul rate"
    # No training is without compute, and a far ceiling rests on a remainder too small to time.
    if part != "compute" and point["ceiling_samples_per_s"] < 10 * point["samples_per_s"]:
        text += f". Without it, at most {digits.number(pace * point['ceiling_samples_per_s'])} samples/s"
    if point["straggler_rank"] >= 0:
        text += f". Rank {point['straggler_rank']:.0f} keeps the others waiting"
    if point["memory_growth_mib_per_s"] > 0:
        text += f". Memory grows by {digits.number(point['memory_growth_mib_per_s'], 2)} MiB/s"
    return f"{text}."


def _next(point: Any, summary: pd.DataFrame, scripted: bool) -> str:
    """The first change for the point's bottleneck that the sweep has not tried."""
    row: dict[str, Any] = {name: None if pd.isna(value) else value for name, value in point.items()}
    shares = {part: (row[f"{part}_ms"] or 0) / row["step_ms"] for part in PARTS}
    step = remedies.Step(row, shares, row["input_cause"], row["workers_needed"], row)
    # Python's work overlaps the kernels. If the card idles this much even so, faster kernels may gain nothing.
    idles = row["bottleneck"] == "compute" and shares["host"] > (shares["host"] + shares["compute"]) / 4
    opening = "The card often waits for Python, so a faster card or precision may gain little. " if idles else ""
    cause = "host" if idles else row["bottleneck"]
    for change in remedies.changes(step, cause):
        axis, value = next(iter(change.settings.items()))
        is_tried = summary[axis].isin([value]).any()
        if not (is_tried or change.after or change.refusal or (scripted and not AXES[axis].outside)):
            text = f"{opening}Run again with --set grid.{axis}={spell(value)}, which {effect(axis, value)}."
            is_unseen = axis == "batch_per_gpu" and scripted and not row["data"]
            return text + " Pass it to the script as {batch_per_gpu}, with a new --out." * is_unseen
    return opening + remedies.REMEDIES[cause].fix


def _trend(summary: pd.DataFrame, point: str) -> str:
    """One sentence for each kind of scaling: of the series that holds the best point, or else of the fastest."""
    unit = "CPU ranks" if summary["device"].iloc[0] == "cpu" else "GPUs"
    long, sentences = scaling(summary), []
    for kind, rows in long.groupby("scaling"):
        grown = rows[rows["series"].isin(rows.loc[rows["gpus"] > rows["baseline_gpus"], "series"])]
        if grown.empty:
            continue
        chosen = grown.assign(has_best=grown["point"] == point).sort_values(["has_best", "samples_per_s"]).iloc[-1]
        series = grown[grown["series"] == chosen["series"]]
        top = series.iloc[-1]
        disturbed = summary.loc[summary["flags"].str.contains(DISTURBED), "point"]
        ends = rows[rows["series"] == chosen["series"]].iloc[[0, -1]]
        if top["efficiency"] > MOST_EFFICIENT or ends["point"].isin(disturbed).any():
            why = (
                "gained more than they can" if top["efficiency"] > MOST_EFFICIENT else "were measured beside other work"
            )
            sentences.append(
                f"{str(kind).capitalize()} ({top['series']}): not known, since {top['gpus']} {unit} {why}."
            )
            continue
        gain = digits.times(top["speedup"], top["speedup_low"], top["speedup_high"])
        sentences.append(
            f"{str(kind).capitalize()} ({top['series']}): {top['gpus']} {unit} give {gain} of "
            f"{top['baseline_gpus']:.0f}, {digits.percent(top['efficiency'])} efficient{_paying(series)}."
        )
    return " ".join(sentences)


def _paying(series: pd.DataFrame) -> str:
    enough = series["worthwhile_gpus"].iloc[0]
    last, more = series[series["gpus"] == enough].iloc[-1], series[series["gpus"] > enough]
    if more.empty:
        return ""
    at_best = (more["speedup_high"] / last["speedup"] - 1) / (more["gpus"].astype(float) / enough - 1)
    return f"; more than {enough} {'do' if (at_best < WORTHWHILE).all() else 'may'} not pay"


def _cost(best: Any, cheapest: Any) -> str:
    unit, column = (
        ("an epoch", "cost_per_epoch") if best["cost_per_epoch"] > 0 else ("a million samples", "cost_per_million")
    )
    text = f"{digits.number(best[column])} for {unit}"
    if cheapest["point"] == best["point"]:
        return f"{text}; no point is cheaper."
    least = digits.number(cheapest[column])
    return f"{text}. The cheapest is {cheapest['label']}: {least}, at {digits.rate(cheapest)} samples/s."
