"""A forecast for other cards, in words and a table. A predicted figure has a tilde and two digits."""

from typing import Any

import pandas as pd

from scalesweep.analysis.report.forecast import costs, figure, interval

_LIMITS = {"memory": "memory bandwidth"}


def _named(row: Any) -> str:
    return f"{row['gpus']:.0f} x {row['card']}" if row["gpus"] > 1 else str(row["card"])


def _best(rows: pd.DataFrame, merit: pd.Series) -> str:
    """`merit` is in proportion to the rate, and so has its interval."""
    low, high = (merit * rows[f"samples_per_s_{end}"] / rows["samples_per_s"] for end in ("low", "high"))
    first = merit.idxmax()
    close = [_named(row) for at, row in rows.iterrows() if at != first and high[at] >= low[first]]
    return _named(rows.loc[first]) + (f", but the intervals also allow {' or '.join(close)}." if close else ".")


def sentences(point: Any, rows: pd.DataFrame) -> dict[str, str]:
    rows = rows.dropna(subset="samples_per_s")
    found = {"Fastest": _best(rows, rows["samples_per_s"])}
    if len(priced := rows.dropna(subset="price")) > 1:
        found["Cheapest"] = _best(priced, 1 / priced["cost_per_million"])
    settings = f"a batch of {point['batch_per_gpu']} on each GPU"
    host = "on a host as fast. The intervals allow for another"
    return found | {"Assumed": f"The step that was measured on {point['card']}, with {settings}, {host}."}


def table(rows: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        if pd.isna(row.samples_per_s):
            return {"card": row.card, "fits": row.fits, "limit": row.limit}
        return {
            "card": row.card,
            "GPUs": f"{row.gpus:.0f}",
            "fits": row.fits,
            "figure": "predicted" if row.predicted else "measured",
            "samples/s": figure(row, row.samples_per_s),
            "interval": interval(row) if row.samples_per_s_low < row.samples_per_s_high else "",
            "limit": _LIMITS.get(row.limit, row.limit),
            "s/epoch": figure(row, row.epoch_s),
        } | costs(row)

    found = pd.DataFrame(map(cells, rows.itertuples())).fillna("")
    return found.loc[:, (found != "").any()]
