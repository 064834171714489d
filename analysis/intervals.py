"""Intervals from repeats. Arguments are numbers or arrays; one repeat gives no interval, and so NaN."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

ALPHA = 0.05


def mean_interval(mean: Any, sd: Any, count: Any) -> tuple[Any, Any]:
    half = stdtrit(count - 1, 1 - ALPHA / 2) * sd / np.sqrt(count)
    return np.maximum(mean - half, 0), mean + half


def log_variance(points: Any) -> tuple[Any, Any]:
    """Of the logarithm of summary rows' rates, with its degrees of freedom."""
    return (points["samples_per_s_sd"] / points["samples_per_s"]) ** 2 / points["repeats"], points["repeats"] - 1


def log_margin(variances: Any, freedoms: Any, alpha: float = ALPHA) -> Any:
    """Half-width for a sum of independent logarithms, which lie along the first axis (Welch and Satterthwaite)."""
    variances, freedoms = np.asarray(variances, float), np.asarray(freedoms, float)
    total = variances.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        freedom = total**2 / (variances**2 / freedoms).sum(axis=0)
    return np.where(total == 0, 0, stdtrit(freedom, 1 - alpha / 2) * np.sqrt(total))


def ratio(top: Any, bottom: Any, alpha: float = ALPHA) -> tuple[Any, Any, Any]:
    """The ratio of two summary rows' rates, or of two aligned frames', with its low and high."""
    value = np.asarray(top["samples_per_s"], float) / np.asarray(bottom["samples_per_s"], float)
    variances, freedoms = zip(log_variance(top), log_variance(bottom), strict=True)
    spread = np.exp(log_margin(variances, freedoms, alpha))
    return value, value / spread, value * spread


def mean_ratio(top: Any, bottom: Any, alpha: float = ALPHA) -> tuple[float, float, float]:
    """The geometric mean of the ratios of two aligned frames, with its low and high."""
    value = float(np.exp(np.log(ratio(top, bottom)[0]).mean()))
    variances, freedoms = map(np.concatenate, zip(log_variance(top), log_variance(bottom), strict=True))
    spread = float(np.exp(log_margin(variances, freedoms, alpha) / len(top)))
    return value, value / spread, value * spread
