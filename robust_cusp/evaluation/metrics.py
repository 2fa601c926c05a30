"""Shares with intervals, detection measures and paired tests."""

import math

import numpy as np
from scipy import optimize, stats

FALSE_ALARM_RATE = 0.05
SIGNIFICANT = 0.05
RELIABLE_CATCH = 0.9
"""The share of successful attacks that a reliable detector catches."""
_Z = float(stats.norm.ppf(1 - SIGNIFICANT / 2))
Rows = np.ndarray | slice
EVERY_ROW = slice(None)


def share(hits: np.ndarray, distinct: Rows = EVERY_ROW) -> tuple[float, float, float]:
    """The share of true values, and Wilson's 95% interval for it from the `distinct` ones. NaN if there are none."""
    if len(hits) == 0:
        return math.nan, math.nan, math.nan
    value, counted = int(np.sum(hits)) / len(hits), hits[distinct]
    low, high = wilson(int(np.sum(counted)) / len(counted), len(counted))
    return value, min(low, value), max(high, value)


def wilson(value: float, count: int) -> tuple[float, float]:
    centre = (value + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(value * (1 - value) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return min(value, max(0.0, centre - half)), max(value, min(1.0, centre + half))


def paired_interval(better: float, worse: float, count: int, z: float = _Z) -> tuple[float, float]:
    """For the difference of two shares on the same images, from how many got better and worse.

    This is Tango's score interval. Without half an image for continuity, it covers too little where changes are rare.
    """

    def excess(difference: float, side: int) -> float:
        linear = (2 * count - better + worse) * difference - better - worse
        root = math.sqrt(max(0, linear**2 + 8 * count * worse * difference * (1 - difference)))
        likeliest_worse = (root - linear) / (4 * count)
        variance = count * (2 * likeliest_worse + difference * (1 - difference))
        return side * (count * difference - better + worse) - 0.5 - z * math.sqrt(max(0, variance))

    def end(side: int) -> float:
        return side if excess(side, side) <= 0 else optimize.brentq(excess, (better - worse) / count, side, (side,))

    return end(-1), end(1)


def auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive outscores a negative. Never flipped: below 0.5 the score points the wrong way."""
    if len(positives) == 0 or len(negatives) == 0:
        return math.nan
    return float(_twice_outscored(positives, negatives).mean() / (2 * len(negatives)))


def outscored(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of the others that lie below it. Ties count half."""
    return _twice_outscored(scores, others) / max(1, 2 * len(others))


def _twice_outscored(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    ordered = np.sort(others)
    return ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")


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


def failure_measures(scores: np.ndarray, wrong: np.ndarray) -> dict[str, float]:
    """How well scores find wrong predictions. For the rate at 85% TPR, right predictions are the positives."""
    from sklearn.metrics import average_precision_score, roc_curve

    if wrong.all() or not wrong.any():
        return dict.fromkeys(["auroc", "auprc_success", "auprc_error", "fpr_at_85tpr", "aurc"], math.nan)
    false_rate, true_rate, _ = roc_curve(~wrong, -scores, drop_intermediate=False)
    return {
        "auroc": auroc(scores[wrong], scores[~wrong]),
        "auprc_success": average_precision_score(~wrong, -scores),
        "auprc_error": average_precision_score(wrong, scores),
        "fpr_at_85tpr": false_rate[np.searchsorted(true_rate, 0.85)],
        "aurc": _risks(scores, wrong).mean(),
    }


def _risks(scores: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """The error rate among the 1, 2, 3, ... least suspicious predictions."""
    return wrong[np.argsort(scores, kind="stable")].cumsum() / np.arange(1, len(wrong) + 1)


def failure_curves(scores: np.ndarray, wrong: np.ndarray, points: int = 100) -> dict[str, np.ndarray]:
    """ROC, precision-recall and risk-coverage at shared thresholds, which are densest where few images are flagged."""
    flagged = np.unique(np.ceil(np.linspace(0, 1, points + 1)[1:] ** 2 * len(wrong)).astype(int))
    caught = wrong[np.argsort(scores, kind="stable")[::-1]].cumsum()[flagged - 1]
    kept = len(wrong) - flagged
    return {
        "false_alarms": (flagged - caught) / max(1, (~wrong).sum()),
        "errors_caught": caught / max(1, wrong.sum()),
        "precision": caught / flagged,
        "coverage": kept / len(wrong),
        "risk": np.where(kept > 0, (wrong.sum() - caught) / kept.clip(1), math.nan),
    }
