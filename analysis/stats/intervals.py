"""Intervals from repeats. Arguments are numbers or arrays; one repeat gives no interval, and so NaN."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

ALPHA = 0.05


def mean_interval(mean: Any, sd: Any, count: Any) -> tuple[Any, Any]:
    half = stdtrit(count - 1, 1 - ALPHA / 2) * sd / np.sqrt(count)
    return np.maximum(mean - half, 0), mean + half


def paired_ratio(ratios: Any) -> tuple[float, float, float]:
    """The geometric mean of the ratios within pairs, with its low and high."""
    logs = np.log(ratios)
    half = stdtrit(len(logs) - 1, 1 - ALPHA / 2) * logs.std(ddof=1) / np.sqrt(len(logs))
    return float(np.exp(logs.mean())), float(np.exp(logs.mean() - half)), float(np.exp(logs.mean() + half))


def log_variance(points: Any) -> tuple[Any, Any]:
    """Of the logarithm of summary rows' rates, with its degrees of freedom."""
    return (points["samples_per_s_sd"] / points["samples_per_s"]) ** 2 / points["repeats"], points["repeats"] - 1


def _freedom(variances: np.ndarray, freedoms: np.ndarray) -> Any:
    """Welch and Satterthwaite's."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return variances.sum(axis=0) ** 2 / (variances**2 / freedoms).sum(axis=0)


def log_margin(variances: Any, freedoms: Any, jointly: bool = False) -> Any:
    """Half-width for a sum of independent logarithms, which lie along the first axis."""
    variances, freedoms = np.asarray(variances, float), np.asarray(freedoms, float)
    total, freedom, alpha = variances.sum(axis=0), _freedom(variances, freedoms), ALPHA
    if jointly:
        alpha /= len(total)  # Bonferroni
        # That far into the tail, a noisy side that looks quiet by chance gains too much freedom. All points tell.
        usual = np.ma.median(np.ma.masked_invalid(variances), axis=1, keepdims=True).filled(np.nan)
        freedom = np.fmin(freedom, _freedom(usual, freedoms))
    return np.where(total == 0, 0, stdtrit(freedom, 1 - alpha / 2) * np.sqrt(total))


def ratio(top: Any, bottom: Any, jointly: bool = False) -> tuple[Any, Any, Any]:
    """The ratio of two summary rows' rates, or of two aligned frames', with its low and high.

    With `jointly`, the 95% is for all the frames' rows at once.
    """
    value = np.asarray(top["samples_per_s"], float) / np.asarray(bottom["samples_per_s"], float)
    variances, freedoms = zip(log_variance(top), log_variance(bottom), strict=True)
    spread = np.exp(log_margin(variances, freedoms, jointly))
    return value, value / spread, value * spread


def mean_ratio(top: Any, bottom: Any) -> tuple[float, float, float]:
    """The geometric mean of the ratios of two aligned frames, with its low and high."""
    value = float(np.exp(np.log(ratio(top, bottom)[0]).mean()))
    variances, freedoms = map(np.concatenate, zip(log_variance(top), log_variance(bottom), strict=True))
    spread = float(np.exp(log_margin(variances, freedoms) / len(top)))
    return value, value / spread, value * spread
