"""The worst case over images that an 8-bit file can hold."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.gradient.annealed import SHARP, Softness, annealed
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import margin
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region

# Steps, first step and softness of each attempt to win back what rounding took.
_POLISHES = ((10, 0.5, SHARP), (30, 2.0, (0.4, 0.015)), (60, 0.5, (0.05, 0.005)))
_DEEP_MARGIN = 0.25
_QUERIES = 500
_MORE_ROOM = 1.01


def round_breaks(
    view: View, judge: Judge, floats: BreakRecord, breaks: BreakRecord, wanted: Tensor, generator: torch.Generator
) -> None:
    """Fill `breaks` with 8-bit versions of the `wanted` images' float breaks.

    The search stopped at the decision boundary, so many need pushing further before they survive rounding.
    """
    deep = replace(view.scale_free(), noise=max(view.noise, _DEEP_MARGIN))

    def offer(rows: Tensor, levels: Tensor, images: Tensor) -> Tensor:
        """Returns the places of those that are still right."""
        region = breaks.region(rows, levels)
        rounded = region.snap(images)
        if (inside := region.contains(rounded)).any():
            breaks.offer(rows[inside], judge(rounded[inside], region[inside], floats.labels[rows[inside]]), "8-bit")
        return (breaks.level[rows] > levels).nonzero()[:, 0]

    def polished(steps: int, first_step: float, softness: Softness, rows: Tensor, region: Region) -> Tensor:
        objective = margin(deep, floats.labels[rows], floats.best.prediction[rows].clamp_min(0))
        return annealed(objective, region.project(floats.best.images[rows]), region, steps, first_step, softness).images

    def searched(rows: Tensor, region: Region) -> Tensor:
        """From an 8-bit start, Square only visits 8-bit images."""
        start, objective = region.snap(floats.best.images[rows]), margin(view, floats.labels[rows])
        return square(objective, region, generator, _QUERIES, start, first_query=4000).images

    grid, whole_levels = floats.grid, floats.threat.around(floats.clean.images, 0.0).bounds_each_pixel
    radii = torch.floor(grid * 255 + 4e-5) / 255 if whole_levels else grid
    with_more_room = torch.searchsorted(radii, radii * (1 if whole_levels else _MORE_ROOM), right=True)
    attempts: list[Callable[[Tensor, Region], Tensor]] = [partial(polished, *settings) for settings in _POLISHES]
    attempts += [searched] * (whole_levels or floats.threat.is_whole)
    # The float search has failed up to here, so a radius that is no larger is not worth a try.
    withstood = torch.cat([grid.new_zeros(1), grid])[floats.level]
    waiting, tried_at = wanted.nonzero()[:, 0], floats.level[wanted]
    while len(kept := (breaks.level[waiting] > tried_at).nonzero()[:, 0]):
        waiting, tried_at = waiting[kept], tried_at[kept]
        left = offer(waiting, tried_at, floats.best.images[waiting])
        left = left[radii[tried_at[left]] > withstood[waiting[left]]]
        for attempt in attempts:
            if len(left):
                rows, levels = waiting[left], tried_at[left]
                region = floats.threat.around(floats.clean.images[rows], radii[levels])
                left = left[offer(rows, levels, attempt(rows, region))]
        tried_at = with_more_room[tried_at]
    floats.offer(torch.arange(len(floats.labels), device=floats.labels.device), breaks.best, "8-bit")
