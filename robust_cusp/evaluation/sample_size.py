"""Whether a gate that is met rests on enough images to pass. Exact copies of an image count once."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from robust_cusp.evaluation.metrics import SIGNIFICANT, paired_interval

_Z = float(stats.norm.isf(SIGNIFICANT))
_ROUNDING = 1e-9
_MOST_IMAGES = 10**9


@dataclass(frozen=True)
class Shortage:
    cause: Literal["too few", "sample", "copies", "unprovable"]
    """Even a perfect result would not clear the gate; or the whole test set may miss it; or only copies meet it; or
    it allows no error at all."""
    distinct: int
    needed: int | None = None
    """The distinct images that would settle it, if the result on them is the same."""


def fewest_images(share: float) -> float:
    """With so many, a perfect result shows at 95%, one-sided, that the true share is at least this."""
    if share >= 1:
        return math.inf
    return math.ceil(math.log(SIGNIFICANT) / math.log(share) - _ROUNDING) if share > 0 else 1


def share_shortage(good: np.ndarray, least: float, not_drawn: int) -> Shortage | None:
    """For a gate that asks for a share of `least`. `good` has the outcome of each distinct image, and the test set
    has `not_drawn` more."""
    count, population = int(good.sum()), len(good) + not_drawn
    most_that_misses = math.ceil(least * population - _ROUNDING) - 1

    def clears(images: int) -> bool:
        """A test set that only just misses the gate would seldom give so good a sample."""
        drawn_good = count * images // len(good)
        return most_that_misses < 0 or stats.hypergeom.sf(drawn_good - 1, population, most_that_misses, images) <= (
            SIGNIFICANT
        )

    if good.mean() < least - _ROUNDING:
        return Shortage("copies", len(good))
    return _shortage(len(good), population, fewest_images(least), clears)


def drop_shortage(was: np.ndarray, now: np.ndarray, limit: float, not_drawn: int) -> Shortage | None:
    """For a gate on the drop between two outcomes of each distinct image. A perfect result is one in which no image
    gets worse. Fewer images are enough only if the gains on them clear the gate by themselves."""
    better, worse, population = (now & ~was).mean(), (was & ~now).mean(), len(was) + not_drawn

    def largest_drop(images: int, z: float) -> float:
        return -paired_interval(better * images, worse * images, images, z)[0]

    def clears(images: int) -> bool:
        return largest_drop(images, _Z * math.sqrt((population - images) / (population - 1))) <= limit

    if worse - better > limit + _ROUNDING:
        return Shortage("copies", len(was))
    fewest = fewest_images(1 - limit)
    if better > worse:
        fewest = min(fewest, _first_that(lambda images: largest_drop(images, _Z) <= limit, 1, _MOST_IMAGES))
    return _shortage(len(was), population, fewest, clears)


def _shortage(distinct: int, population: int, fewest: float, clears: Callable[[int], bool]) -> Shortage | None:
    """`clears` tells whether a sample of that size, with the same result, speaks for the whole test set."""
    if math.isinf(fewest):
        return Shortage("unprovable", distinct)
    if distinct >= fewest and (distinct == population or clears(distinct)):
        return None
    needed = _first_that(clears, max(distinct + 1, int(fewest)), population)
    return Shortage("too few" if distinct < fewest else "sample", distinct, needed)


def _first_that(holds: Callable[[int], bool], start: int, stop: int) -> int:
    """`stop` if none before it does."""
    return start + bisect_left(range(start, stop), True, key=holds)
