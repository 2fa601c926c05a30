"""Intervals over both trainings and images, and what they decide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from robust_cusp.evaluation.metrics import EVERY_ROW, SIGNIFICANT, Rows, outscored, paired_interval, wilson

EQUAL_WITHIN = 0.05
"""The widest difference that an interval may allow, and still be called equal."""
FEWEST_CASES = 10


@dataclass(frozen=True)
class Measure:
    """One model's figure, as a mean of one part for each image. For a figure that is no plain mean, a part is the
    figure plus that image's influence on it."""

    parts: np.ndarray
    cases: int
    """How many images can move it. With too few, it is undefined."""

    @classmethod
    def of(cls, hits: Any) -> "Measure":
        return cls(np.asarray(hits, float), len(hits))

    @classmethod
    def among(cls, hits: np.ndarray, members: np.ndarray) -> "Measure":
        """The share of hits among some of the images. `hits` has a value for each of the `members`."""
        parts = np.full(len(members), hits.mean() if len(hits) else math.nan)
        parts[members] += (hits - parts[0]) * len(members) / max(1, len(hits))
        return cls(parts, len(hits))

    @classmethod
    def auroc(
        cls, positives: np.ndarray, positive: np.ndarray, negatives: np.ndarray, negative: np.ndarray
    ) -> "Measure":
        """By DeLong's method. Each set of scores comes with the images that it belongs to, which may overlap."""
        above, below = cls.among(outscored(positives, negatives), positive), 1 - outscored(negatives, positives)
        parts = above.parts + cls.among(below, negative).parts - above.parts.mean()
        return cls(parts, min(len(positives), len(negatives)))

    def __getitem__(self, rows: Rows) -> "Measure":
        parts = self.parts[rows]
        return Measure(parts, math.ceil(self.cases * len(parts) / max(1, len(self.parts))))

    def __sub__(self, other: "Measure") -> "Measure":
        return Measure(self.parts - other.parts, min(self.cases, other.cases))


def half_width(by_seed: Sequence[Measure], looks: int = 1) -> float:
    """Of the 95% interval for the mean over seeds, valid for so many `looks` together. All saw the same images.

    The seeds' means vary by training, and the images add what all seeds share. Each source gets its own quantile
    (Banerjee's interval), so that a few seeds that agree by luck cannot borrow the images' certainty. One seed gives
    an interval over images alone.
    """
    table, tail = np.stack([measure.parts for measure in by_seed]), SIGNIFICANT / 2 / looks
    seeds, images = table.shape
    if images < 2:
        return math.inf
    per_image = stats.t.isf(tail, images - 1) ** 2 / images
    shared, over_seeds = table.mean(axis=0).var(ddof=1), 0.0
    if seeds > 1:
        residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
        apart = (residuals**2).sum() / (seeds - 1) / (images - 1) / seeds
        over_seeds = stats.t.isf(tail, seeds - 1) ** 2 * table.mean(axis=1).var(ddof=1) / seeds
        # Counts of images can tie exactly, though the seeds differ image by image.
        shared, over_seeds = max(0.0, shared - apart), max(over_seeds, per_image * apart)
    return math.sqrt(over_seeds + per_image * shared)


def _mean(by_seed: Sequence[Measure]) -> float:
    return float(np.mean([measure.parts for measure in by_seed]))


def mean_share(by_seed: Sequence[Measure], distinct: Rows = EVERY_ROW) -> tuple[float, float, float]:
    """With its interval from the `distinct` images, which is never narrower than Wilson's for that share of all the
    seeds' cases."""
    if math.isnan(value := _mean(by_seed)):
        return value, value, value
    by_seed = [measure[distinct] for measure in by_seed]
    mean, half = _mean(by_seed), half_width(by_seed)
    # Near 0 and 1 the seeds may well fail on the same few images, so there those of one seed count.
    cases = max(measure.cases for measure in by_seed)
    low, high = wilson(
        min(max(mean, 0.0), 1.0), cases * (1 if min(mean, 1 - mean) * cases < FEWEST_CASES else len(by_seed))
    )
    return value, max(0.0, min(mean - half, low, value)), min(1.0, max(mean + half, high, value))


def lead(
    differences: Sequence[Measure], looks: int = 1, more_is_better: bool = True, distinct: Rows = EVERY_ROW
) -> dict[str, Any]:
    """The mean difference, its interval from the `distinct` images, and a verdict: better, worse, equal, or
    undecided."""
    counted = [measure[distinct] for measure in differences]
    if min(measure.cases for measure in counted) < FEWEST_CASES:
        return {"difference": math.nan, "low": math.nan, "high": math.nan, "verdict": "too few cases"}
    mean, (low, high) = _mean(differences), _interval_of_difference(counted, looks)
    low, high = min(low, mean), max(high, mean)
    if low > 0 or high < 0:
        verdict = "better" if (mean > 0) == more_is_better else "worse"
    else:
        verdict = "equal" if max(-low, high) <= EQUAL_WITHIN else "undecided"
    return {"difference": mean, "low": max(-1.0, low), "high": min(1.0, high), "verdict": verdict}


def _interval_of_difference(by_seed: Sequence[Measure], looks: int) -> tuple[float, float]:
    parts, cases = by_seed[0].parts, min(measure.cases for measure in by_seed)
    if len(by_seed) == 1 and cases == len(parts) and np.isin(parts, (-1, 0, 1)).all():  # two outcomes of each image
        z = float(stats.norm.isf(SIGNIFICANT / 2 / looks))
        return paired_interval(int((parts > 0).sum()), int((parts < 0).sum()), cases, z)
    # Models that agree on every image seen may still differ on about this share of others.
    half = max(half_width(by_seed, looks), math.log(2 * looks / SIGNIFICANT) / cases)
    return _mean(by_seed) - half, _mean(by_seed) + half
