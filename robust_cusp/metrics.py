"""Shares with intervals, detection measures and paired tests."""

import math

import numpy as np
from scipy import stats

FALSE_ALARM_RATE = 0.05
_Z = float(stats.norm.ppf(0.975))


def share(hits: np.ndarray) -> tuple[float, float, float]:
    """The share of true values, and Wilson's 95% interval for it. NaN if there are no values."""
    count = len(hits)
    if count == 0:
        return math.nan, math.nan, math.nan
    value = int(np.sum(hits)) / count
    centre = (value + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(value * (1 - value) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return value, min(value, max(0.0, centre - half)), max(value, min(1.0, centre + half))


def auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive outscores a negative. Never flipped: below 0.5 the score points the wrong way."""
    if len(positives) == 0 or len(negatives) == 0:
        return math.nan
    ordered = np.sort(negatives)
    outscored = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(outscored.mean() / (2 * len(ordered)))


def alarm_threshold(clean_scores: np.ndarray) -> float:
    """A fresh clean image exceeds it with a chance of at most 5%, given at least 19 scores."""
    if len(clean_scores) == 0:
        return math.inf
    rank = math.ceil((len(clean_scores) + 1) * (1 - FALSE_ALARM_RATE) - 1e-9)
    return float(np.sort(clean_scores)[min(rank, len(clean_scores)) - 1])


def paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """McNemar's exact test that two models are right equally often on the same images."""
    only_first, only_second = int(np.sum(first & ~second)), int(np.sum(~first & second))
    return float(min(1.0, 2 * stats.binom.cdf(min(only_first, only_second), only_first + only_second, 0.5)))


def holm(p_values: np.ndarray) -> np.ndarray:
    """P-values corrected for being one of many."""
    order = np.argsort(p_values)
    corrected = np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected
