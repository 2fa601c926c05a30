"""The worst case over images that an 8-bit file can hold."""

from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.attacks.annealed import annealed
from robust_cusp.attacks.balls import Ball, make_ball
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.ledger import Ledger
from robust_cusp.attacks.objectives import margin
from robust_cusp.attacks.search import Search
from robust_cusp.attacks.square import square

# Steps, first step and softness of each attempt to win back what rounding took.
_POLISHES = ((10, 0.5, 0.0), (30, 2.0, 0.5), (60, 0.5, 0.05))
_DEEP_MARGIN = 0.25
_QUERIES = 500


def round_breaks(
    search: Search, judge: Judge, floats: Ledger, ledger: Ledger, wanted: Tensor, generator: torch.Generator
) -> None:
    """Fill `ledger` with 8-bit versions of the `wanted` images' float breaks.

    The search stopped at the decision boundary, so many need pushing further before they survive rounding.
    """
    deep = replace(search.scale_free(), noise=max(search.noise, _DEEP_MARGIN))

    def offer(rows: Tensor, images: Tensor, ball: Ball) -> Tensor:
        rounded = ball.snap(images)
        if (inside := ball.contains(rounded)).any():
            ledger.offer(rows[inside], judge(rounded[inside], ball[inside], floats.labels[rows[inside]]), "8-bit")
        return rows[ledger.level[rows] > level]

    # Under L-inf only whole levels count, so an epsilon that allows no more than the last needs no second try.
    radii = torch.floor(floats.grid * 255 + 4e-5) / 255 if floats.norm == "linf" else floats.grid
    for level, radius in enumerate(radii):
        same_room = level > 0 and radius == radii[level - 1]
        rows = (
            (floats.level == level if same_room else floats.level <= level) & (ledger.level > level) & wanted
        ).nonzero()[:, 0]
        if len(rows):
            rows = offer(rows, floats.best.images[rows], ledger.ball(rows, level))
        for steps, first_step, softness in _POLISHES:
            if len(rows) and radius > 0:
                ball, start = ledger.ball(rows, level), floats.best.images[rows]
                usable = make_ball(ball.norm, ball.centre, radius)
                objective = margin(deep, floats.labels[rows], floats.best.prediction[rows].clamp_min(0))
                rows = offer(
                    rows, annealed(objective, usable.project(start), usable, steps, first_step, softness).images, ball
                )
        if len(rows) and radius > 0 and floats.norm == "linf":  # from an 8-bit start, Square only visits 8-bit images
            ball = make_ball("linf", floats.clean.images[rows], radius)
            start, objective = ball.snap(floats.best.images[rows]), margin(search, floats.labels[rows])
            offer(
                rows,
                square(objective, ball, generator, _QUERIES, start, first_query=4000).images,
                ledger.ball(rows, level),
            )
    floats.offer(torch.arange(len(floats.labels), device=floats.labels.device), ledger.best, "8-bit")
