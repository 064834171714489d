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
