"""Numbers as text, with no more digits than a timing can defend."""

import math
from typing import Any

import pandas as pd


def number(value: Any, digits: int = 3) -> str:
    if pd.isna(value):
        return ""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    places = digits - 1 - math.floor(math.log10(abs(value)))
    return f"{round(value, places):,.{max(places, 0)}f}"


def rate(point: Any) -> str:
    """A fourth digit only where the interval supports it."""
    half = point["samples_per_s_high"] - point["samples_per_s"]
    if pd.isna(half):
        return number(point["samples_per_s"])
    share = half / point["samples_per_s"]
    return f"{number(point['samples_per_s'], 4 if share < 0.005 else 3)} ±{max(share, 0.001):.{int(share < 0.1)}%}"


def times(value: Any, low: Any = None, high: Any = None) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.2f}x" + ("" if pd.isna(low) or low == high else f" ({low:.2f} to {high:.2f})")


def percent(share: Any) -> str:
    return "" if pd.isna(share) else f"{share:.0%}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{number(seconds, 2)} s"
    minutes = round(seconds / 60)
    if minutes < 10:
        return f"{seconds / 60:.1f} min"
    if minutes < 600:
        return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
    return f"{number(seconds / 3600, 2)} h"


def money(amount: Any) -> str:
    if pd.isna(amount):
        return ""
    return (
        f"${float(number(amount).replace(',', '')):,.2f}"
        if 0.1 <= amount < 100
        else f"${number(amount, 2 + (amount > 1))}"
    )
