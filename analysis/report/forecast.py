"""A forecast in words and a table. A predicted figure has a tilde and two digits, and its row says what it is."""

from typing import Any

import pandas as pd

from scalesweep.analysis.report import digits
from scalesweep.analysis.scale.prediction import Model
from scalesweep.analysis.scale.series import worthwhile
from scalesweep.analysis.stats import influence
from scalesweep.trainables.vocabulary.recipe import Recipe


def origin(point: Any, summary: pd.DataFrame, recipe: Recipe | None) -> dict[str, str]:
    """Which point a forecast is of, where there are several. It is not the fastest if that was not diagnosed."""
    if recipe and recipe.settings and point["point"] == recipe.point:
        return {"Of": "The script under its recipe."}
    names = [name for name in influence.swept(summary[summary["gpus"] == 1]) if name != "nodes"]
    if not names:
        return {}
    (settings,) = influence.labels(summary[summary["point"] == point["point"]], names)
    return {"Of": f"The script without its recipe, at {settings}." if recipe and recipe.settings else f"{settings}."}


def sentences(model: Model, rows: pd.DataFrame) -> dict[str, str]:
    base, links = model.base, model.links
    unit = "CPU ranks" if base["device"] == "cpu" else "GPUs"
    held = {
        "weak": f"With a batch of {base['batch_per_gpu']} on each",
        "strong": f"With a global batch of {base['global_batch']}",
    }
    found = {}
    for kind, opening in held.items():
        series = rows[rows["scaling"] == kind]
        if (most := series["gpus"].max()) > 1:
            enough = series["worthwhile_gpus"].iloc[0]
            verdict = f"all {most} {unit} should pay" if enough == most else f"{unit} stop paying after {enough}"
            least, best = (_worthwhile(series, end) for end in ("samples_per_s_low", "samples_per_s_high"))
            if least < enough or best > enough:
                span = f"{min(least, enough)} to {max(best, enough)}"
                verdict = f"the intervals leave it open: anything from {span} {unit} may pay"
            found[f"{kind.capitalize()} scaling"] = f"{opening}, {verdict}."
    used = {"within nodes": links.within, "between them": links.between if rows["nodes"].max() > 1 else None}
    named = [f"{link.name} {place}" for place, link in used.items() if link]
    found["Assumed"] = (
        f"DDP on nodes of {model.gpus_per_node} {unit} and {model.cores_per_node:g} cores; {'; '.join(named)}. "
        "Change these with --gpus-per-node, --cores-per-node and --links of `scalesweep predict`."
    )
    cautions = []
    if base["device"] == "cpu":
        cautions.append("The sweep ran on CPU ranks, which say nothing of GPUs.")
    if links.device != base["device"] and links.copy_bytes_per_s:
        cautions.append(f"The links were measured on {links.device}, and the sweep on {base['device']}.")
    if pd.isna(base["bottleneck"]):
        cautions.append("The step was not diagnosed, so all of it is taken for compute.")
    if min(model.batches) > 1 / rows.loc[rows["scaling"] == "strong", "gpus"].max():
        cautions.append("Strong scaling needs smaller batches than were measured. Add them to grid.batch_per_gpu.")
    return found | ({"Caution": " ".join(cautions)} if cautions else {})


def _worthwhile(series: pd.DataFrame, end: str) -> int:
    """If every predicted rate lay at this end of its interval."""
    rates = series[end].where(series["predicted"], series["samples_per_s"])
    return int(worthwhile(series.assign(samples_per_s=rates).to_dict("records")))


def figure(row: Any, value: float) -> str:
    return f"~{digits.number(value, 2)}" if row.predicted and pd.notna(value) else digits.number(value)


def interval(row: Any) -> str:
    """Of its rate, with as many digits as that has."""
    ends = [digits.number(end, 2 if row.predicted else 3) for end in (row.samples_per_s_low, row.samples_per_s_high)]
    return " to ".join(ends) if all(ends) else ""


def costs(row: Any) -> dict[str, str]:
    """The last cells of a row."""
    return {
        "cost/epoch": figure(row, row.cost_per_epoch),
        "run": "~" * row.predicted + digits.duration(row.run_s) if row.run_s > 0 else "",
        "its cost": "~" * row.predicted + digits.money(row.run_cost) if row.run_cost > 0 else "",
    }


def table(rows: pd.DataFrame, device: str) -> pd.DataFrame:
    unit = "ranks" if device == "cpu" else "GPUs"

    def cells(row: Any) -> dict[str, str]:
        return {
            "scaling": row.scaling,
            unit: str(row.gpus),
            "nodes": str(row.nodes),
            "figure": "predicted" if row.predicted else "measured",
            "samples/s": figure(row, row.samples_per_s),
            "interval": interval(row),
            "efficiency": ("~" if row.predicted else "") + digits.percent(row.efficiency),
            "limit": "" if pd.isna(row.limit) else row.limit,
            "s/epoch": figure(row, row.epoch_s),
            f"{unit[:-1]} hours/epoch": figure(row, row.gpu_hours_per_epoch),
        } | costs(row)

    found = pd.DataFrame(map(cells, rows.itertuples()))
    return found.loc[:, (found != "").any()]
