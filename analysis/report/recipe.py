"""What `tune` found, in words and tables."""

import math
import shlex
from typing import Any

import pandas as pd

from scalesweep.analysis.diagnosis.split import PARTS
from scalesweep.analysis.record.store import Manifest, Store
from scalesweep.analysis.report import digits, run
from scalesweep.analysis.report.answer import limit_of, with_pauses
from scalesweep.analysis.report.findings import Focus
from scalesweep.analysis.stats import runs
from scalesweep.trainables.vocabulary.axes import effect, label
from scalesweep.trainables.vocabulary.recipe import MOST_STEP_ERROR, PATCH, Recipe


def answer(recipe: Recipe, summary: pd.DataFrame, store: Store, focus: Focus | None) -> dict[str, str]:
    """Sentences by heading, in reading order."""
    chosen = summary[(summary["point"] == recipe.point) & (summary["status"] == "ok")]
    place = "CPU ranks, not GPUs" if recipe.device == "cpu" else chosen["card"].iloc[0]
    rate = f"{digits.number(recipe.samples_per_s)} samples/s on {place}"
    if recipe.settings:
        gain = digits.times(recipe.gain, recipe.gain_low, recipe.gain_high)
        before = digits.number(recipe.samples_per_s_before)
        does = "; ".join(f"{effect(axis, value)} ({label({axis: value})})" for axis, value in recipe.settings.items())
        steps = f"the steps alone {digits.times(recipe.step_gain)}, " * (
            abs((recipe.step_gain or recipe.gain) / recipe.gain - 1) > 0.005
        )
        own = summary[(summary["point"] == store.manifest.first_point) & (summary["status"] == "ok")]
        found = _run(recipe, (own if len(own) else chosen).iloc[0], store.manifest) | {
            "Recipe": f"It {does}.",
            "Gain": f"{gain} in {recipe.pairs} fresh pairs; {steps}from {before} to {rate}.",
            "Shares": "; ".join(f"{label(each['settings'])} {digits.percent(each['share'])}" for each in recipe.levers),
            "Loss": _loss(recipe),
            "Start-up": _startup(recipe),
        }
    elif recipe.untried and not recipe.rejected:
        found = {"Nothing tried": f"The budget is too short for a change and its proof. The script runs at {rate}."}
    else:
        found = {
            "Nothing found": f"No change that was tried is both surely faster and safe. The script runs at {rate}."
        }
    if not recipe.settings and recipe.run_s_before:
        found = run.opening(recipe.run_s_before, chosen.iloc[0], store.manifest) | found
    if recipe.cautions:
        found["Caution"] = " ".join(recipe.cautions)
    if limit := limit_of(chosen.iloc[0], recipe.samples_per_s):
        found["Limit"] = limit
    found |= {} if recipe.settings else with_pauses(chosen.iloc[0], recipe.samples_per_s)
    found |= focus.sentences() if focus else {}
    if recipe.untried and recipe.budget_needed_s:
        tried = [each["settings"] for each in recipe.rejected]
        untried = "; ".join(label(each) + " once more" * (each in tried) for each in recipe.untried)
        minutes = math.ceil(recipe.budget_needed_s / 60)
        found["Out of time"] = f"Still to do: {untried}. The same command with --budget {minutes}m goes on from here."
    if recipe.settings and store.manifest.scripted:
        found["Next"] = f"scalesweep apply {shlex.quote(str(store.folder))} -- {store.manifest.workload}"
    if recipe.patch:
        found["To commit"] = _patch(recipe, store)
    return found


def _patch(recipe: Recipe, store: Store) -> str:
    if refusal := recipe.patch.get("refusal"):
        return f"There is no patch. {refusal.splitlines()[0]}"
    script, *added = recipe.patch["files"]
    plain = label({axis: recipe.settings[axis] for axis in recipe.patch["plain"]})
    does = " and ".join([f"sets {plain}"] * bool(plain) + [f"applies {file}" for file in added])
    return f"git apply {shlex.quote(f'{store.folder}/{PATCH}')}, after which {script} {does}. It ran so in a trial."


def _run(recipe: Recipe, point: Any, manifest: Manifest) -> dict[str, str]:
    def become(before: float, after: float) -> str:
        verb = "become" if manifest.price_per_gpu_hour else "becomes"
        return f"{run.spent(before, point, manifest)} {verb} {run.spent(after, point, manifest)}"

    if recipe.run_s and recipe.run_s_before:
        return {"Run": f"{become(recipe.run_s_before, recipe.run_s)}, {run.extent(point, manifest)}"}
    if recipe.epoch_s and recipe.epoch_s_before:
        return {"Epoch": f"{become(recipe.epoch_s_before, recipe.epoch_s)}. {run.counted(point)} {run.UNKNOWN}"}
    return {}


def _loss(recipe: Recipe) -> str:
    last = recipe.levers[-1]
    if last["loss_drift"] is None:
        return f"Finite over {last['verified_steps']} steps."
    drift, spread = digits.number(last["loss_drift"], 2), digits.number(last["seed_spread"], 2)
    same = f"within {drift} of the script's own, where another seed moves it by {spread}"
    curve = f"For {last['verified_steps']} steps the loss was {same if last['loss_drift'] else 'identical'}."
    if last.get("step_error") is None:
        return curve
    error = digits.number(100 * last["step_error"], 2)
    passes = "1 pass" if last["audits"] == 1 else f"{last['audits']} passes"
    found = f"at most {error}% from the script's, as rounding explains" if last["step_error"] else "identical"
    if last["step_error"] > MOST_STEP_ERROR:
        found = f"of about the script's size. In this model any rounding changes its direction, here by {error}%"
    return f"{curve} In {passes} run both ways, the gradient was {found}."


def _startup(recipe: Recipe) -> str:
    added, first = recipe.startup_added_s or 0, recipe.first_startup_added_s or 0
    text = f"{added:.1f} s longer, paid back after {recipe.payback_steps:,} steps." if added >= 0.05 else "No longer."
    return text + (
        f" With cold caches, as at the first start, about {first:.0f} s longer." if first > added + 3 else ""
    )


def rejected(recipe: Recipe) -> pd.DataFrame:
    rows = [(label(each["settings"]), each["reason"]) for each in recipe.rejected]
    rows = [(change, why.replace(f"{change.split()[0]} steps aside", "It steps aside", 1)) for change, why in rows]
    return pd.DataFrame(rows, columns=["change", "why not"])


def where_the_time_goes(recipe: Recipe, summary: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """Seconds of the run, or else of an epoch, that add up to what the answer says."""
    before, after = (recipe.run_s_before, recipe.run_s) if recipe.run_s else (recipe.epoch_s_before, recipe.epoch_s)
    if not (recipe.settings and before and after):
        return pd.DataFrame()
    points = summary[summary["status"] == "ok"].drop_duplicates("point").set_index("point")
    points = points.reindex([manifest.first_point, recipe.point]).set_axis(["as it is", "with the recipe"])
    ms = points[[f"{part}_ms" for part in PARTS]].astype(float).set_axis(PARTS, axis=1)
    ms = ms.join(points[list(runs.PAUSES)].astype(float).ffill().rename(columns=runs.PAUSES)).fillna(0)
    ms["steps, not split"] = points["step_ms"].where(points["bottleneck"].isna(), 0).astype(float)
    training_s = before - (float(runs.start_s(points.iloc[0])) if recipe.run_s else 0)
    seconds = ms.mul([training_s, training_s / recipe.gain] / ms.sum(axis=1), axis=0)
    return seconds.assign(start=([before, after] - seconds.sum(axis=1)).round(6).clip(lower=0))
