"""The worst case over images that an 8-bit file can hold."""

from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.gradient.annealed import annealed
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import margin
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region

# Steps, first step and softness of each attempt to win back what rounding took.
_POLISHES = ((10, 0.5, 0.0), (30, 2.0, 0.5), (60, 0.5, 0.05))
_DEEP_MARGIN = 0.25
_QUERIES = 500


def round_breaks(
    view: View, judge: Judge, floats: BreakRecord, breaks: BreakRecord, wanted: Tensor, generator: torch.Generator
) -> None:
    """Fill `breaks` with 8-bit versions of the `wanted` images' float breaks.

    The search stopped at the decision boundary, so many need pushing further before they survive rounding.
    """
    deep = replace(view.scale_free(), noise=max(view.noise, _DEEP_MARGIN))

    def offer(rows: Tensor, images: Tensor, region: Region) -> Tensor:
        rounded = region.snap(images)
        if (inside := region.contains(rounded)).any():
            breaks.offer(rows[inside], judge(rounded[inside], region[inside], floats.labels[rows[inside]]), "8-bit")
        return rows[breaks.level[rows] > level]

    # Where only whole levels count, an epsilon that allows no more than the last needs no second try.
    whole_levels = floats.threat.around(floats.clean.images, 0.0).bounds_each_pixel
    radii = torch.floor(floats.grid * 255 + 4e-5) / 255 if whole_levels else floats.grid
    for level, radius in enumerate(radii):
        same_room = level > 0 and radius == radii[level - 1]
        rows = (
            (floats.level == level if same_room else floats.level <= level) & (breaks.level > level) & wanted
        ).nonzero()[:, 0]
        if len(rows):
            rows = offer(rows, floats.best.images[rows], breaks.region(rows, level))
        for steps, first_step, softness in _POLISHES:
            if len(rows) and radius > 0:
                region, start = breaks.region(rows, level), floats.best.images[rows]
                usable = region.around(region.centre, radius)
                objective = margin(deep, floats.labels[rows], floats.best.prediction[rows].clamp_min(0))
                rows = offer(
                    rows, annealed(objective, usable.project(start), usable, steps, first_step, softness).images, region
                )
        if len(rows) and radius > 0 and whole_levels:  # from an 8-bit start, Square only visits 8-bit images
            region = floats.threat.around(floats.clean.images[rows], radius)
            start, objective = region.snap(floats.best.images[rows]), margin(view, floats.labels[rows])
            offer(
                rows,
                square(objective, region, generator, _QUERIES, start, first_query=4000).images,
                breaks.region(rows, level),
            )
    floats.offer(torch.arange(len(floats.labels), device=floats.labels.device), breaks.best, "8-bit")
