"""What `tune` found, in words and tables."""

import math
import shlex

import pandas as pd

from scalesweep.analysis.record.store import Store
from scalesweep.analysis.report import digits
from scalesweep.analysis.report.answer import limit_of, with_pauses
from scalesweep.analysis.report.findings import Focus
from scalesweep.trainables.vocabulary.axes import label
from scalesweep.trainables.vocabulary.recipe import Recipe


def answer(recipe: Recipe, summary: pd.DataFrame, store: Store, focus: Focus | None) -> dict[str, str]:
    """Sentences by heading, in reading order."""
    chosen = summary[(summary["point"] == recipe.point) & (summary["status"] == "ok")]
    place = "CPU ranks, not GPUs" if recipe.device == "cpu" else chosen["card"].iloc[0]
    rate = f"{digits.number(recipe.samples_per_s)} samples/s on {place}"
    if recipe.settings:
        gain = digits.times(recipe.gain, recipe.gain_low, recipe.gain_high)
        before = digits.number(recipe.samples_per_s_before)
        found = {
            "Recipe": f"{label(recipe.settings)}.",
            "Gain": f"{gain}, from {before} to {rate}, in {recipe.pairs} fresh pairs.",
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
    if recipe.cautions:
        found["Caution"] = " ".join(recipe.cautions)
    if limit := limit_of(chosen.iloc[0]):
        found["Limit"] = limit
    found |= with_pauses(chosen.iloc[0]) | (focus.sentences() if focus else {})
    if recipe.untried and recipe.budget_needed_s:
        untried, minutes = "; ".join(map(label, recipe.untried)), math.ceil(recipe.budget_needed_s / 60)
        found["Out of time"] = f"Not tried: {untried}. The same command with --budget {minutes}m goes on from here."
    if recipe.settings and store.manifest.scripted:
        found["Next"] = f"scalesweep apply {shlex.quote(str(store.folder))} -- {store.manifest.workload}"
    return found


def _loss(recipe: Recipe) -> str:
    last = recipe.levers[-1]
    if last["loss_drift"] is None:
        earlier = " The changes before the last were verified in full." if len(recipe.levers) > 1 else ""
        return f"Finite over {last['verified_steps']} steps.{earlier}"
    drift, spread = digits.number(last["loss_drift"], 2), digits.number(last["seed_spread"], 2)
    curve = (
        f"Verified over {last['verified_steps']} steps: {drift} from the script's own, whose seeds are {spread} apart."
    )
    if last.get("step_error") is None:
        return curve
    error = digits.number(100 * last["step_error"], 2)
    audits = f"In {last['audits']} steps run both ways, the gradient was at most {error}% from the script's"
    return f"{curve} {audits}, as rounding explains."


def _startup(recipe: Recipe) -> str:
    added, first = recipe.startup_added_s or 0, recipe.first_startup_added_s or 0
    text = f"{added:.1f} s longer, paid back after {recipe.payback_steps:,} steps." if added >= 0.05 else "No longer."
    return text + (f" The first start, with cold caches, took {first:.0f} s more." if first > added + 3 else "")


def rejected(recipe: Recipe) -> pd.DataFrame:
    rows = [(label(each["settings"]), each["reason"]) for each in recipe.rejected]
    return pd.DataFrame(rows, columns=["change", "why not"])
