"""report.html: one file that needs no network."""

from importlib.resources import files

import jinja2
import pandas as pd

from scalesweep.analysis.diagnosis import flags
from scalesweep.analysis.record.schema import ENVIRONMENT
from scalesweep.analysis.record.store import Manifest
from scalesweep.analysis.report import charts, digits, forecast, recipe, tables
from scalesweep.analysis.report.findings import Focus
from scalesweep.analysis.report.findings import table as findings_table
from scalesweep.analysis.scale.prediction import Model
from scalesweep.trainables.vocabulary.recipe import Recipe


def render(
    summary: pd.DataFrame,
    manifest: Manifest,
    answer: dict[str, str],
    tuned: tuple[Recipe, pd.DataFrame] | None = None,
    findings: pd.DataFrame | None = None,
    focus: Focus | None = None,
    predicted: tuple[Model, pd.DataFrame] | None = None,
) -> str:
    """`tuned` is a recipe, and the loss curves behind it."""
    source = files("scalesweep.analysis.report").joinpath("page.html.j2").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    ranking = tables.ranking(summary)
    measured = summary.loc[ranking.index]
    for heading, column in {
        "ceiling/s": "ceiling_samples_per_s",
        "TFLOP/s": "tflop_per_s",
        "J/sample": "joules_per_sample",
        "s/epoch": "epoch_s",
        "cost/epoch": "cost_per_epoch",
    }.items():
        if measured[column].notna().any():
            ranking.insert(len(ranking.columns) - ("flags" in ranking), heading, measured[column].map(digits.number))
    seen = {name: sorted(summary[name].dropna().unique()) for name in ("device", *ENVIRONMENT)}
    return template.render(
        manifest=manifest,
        counts=summary["status"].value_counts().to_dict(),
        answer=answer,
        warnings=flags.explain(summary),
        chart={
            chart.__name__: charts.draw(chart, summary)
            for chart in (charts.breakdown, charts.scaling_curves, charts.batch_curves, charts.frontier)
        }
        | {
            "run": tuned
            and charts.draw(charts.before_and_after, recipe.where_the_time_goes(tuned[0], summary, manifest))
        }
        | {"losses": tuned and charts.draw(charts.losses, tuned[1])}
        | {"timeline": focus and charts.draw(charts.timeline, focus.events)},
        findings=pd.DataFrame() if findings is None else findings_table(findings, summary),
        focus=focus,
        rejected=recipe.rejected(tuned[0]) if tuned else pd.DataFrame(),
        outlook=predicted and forecast.sentences(*predicted),
        predictions=predicted and forecast.table(predicted[1], "cuda"),
        effects=tables.axis_effects(summary),
        ranking=ranking,
        failures=tables.failures(summary),
        environment={name: ", ".join(map(str, values)) for name, values in seen.items() if values},
    )
