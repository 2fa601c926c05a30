"""The attacks that the worst-case search can send to an image, cheapest first."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robust_cusp.attacks.annealed import annealed
from robust_cusp.attacks.apgd import apgd
from robust_cusp.attacks.balls import unit
from robust_cusp.attacks.diagnosis import Diagnosis
from robust_cusp.attacks.frontier import Frontier
from robust_cusp.attacks.linear import (
    GRADIENT_VALUES,
    across_the_boundary,
    estimated_lead_gradients,
    lead_gradients,
    linear_optima,
)
from robust_cusp.attacks.objectives import cross_entropy, dlr, margin
from robust_cusp.attacks.rationing import Ration
from robust_cusp.attacks.square import square

Attempts = Iterator[tuple[Tensor, Tensor]]
"""Rows, and a candidate image for each. The scheduler records each attempt before it asks for the next."""

_FEWEST_RATIONED = 50
_SMOOTHED_STEPS = 12


@dataclass(frozen=True)
class Stage:
    name: str
    attempts: Callable[[Frontier, Tensor], Attempts]
    ration: Ration | None = None
    """None sends it every image."""
    gradient_free: bool = False
    """Images without a usable gradient get it whatever the ration says."""
    in_doubt: Ration | None = None
    """For a gradient-free stage, the ration once gradients are in doubt."""


def stages(effort: str, diagnosis: Diagnosis, images: int) -> list[Stage]:
    quick, thorough = effort == "quick", effort == "thorough"

    def rationed(share: float = 0.12, safety: float = 3.0) -> Ration:
        scale = 3 if thorough else 0.5 if quick else 1
        return Ration(math.ceil(scale * share * max(images, _FEWEST_RATIONED)), safety * math.sqrt(scale))

    def targeted(rivals: int, steps: int, softness: float, ration: Ration | None = None) -> Stage:
        return Stage("soft-targeted", partial(_targeted, rivals=rivals, steps=steps, softness=softness), ration)

    def without_gradients(
        name: str, attempts: Callable[[Frontier, Tensor], Attempts], share: float, in_doubt: float, safety: float
    ) -> Stage:
        ration, wider = (None if diagnosis.masked else rationed(part, safety) for part in (share, in_doubt))
        return Stage(name, attempts, ration, gradient_free=True, in_doubt=wider)

    plan = [
        Stage("soft-pgd", _untargeted),
        Stage("linear", partial(_linear, rivals=9 if quick else 1000 if thorough else 100, estimate=False)),
    ]
    estimated, donated = partial(_linear, rivals=20, estimate=True), partial(_other_images, donors=diagnosis.probe)
    plan += [
        Stage("other-image", donated, rationed(0), gradient_free=True),
        without_gradients("finite-differences", estimated, 0, 0.12, safety=3.0),
    ]
    if quick:
        plan += [targeted(2, 15, 0.5), Stage("apgd", partial(_apgd, rivals=1, steps=20), rationed())]
    else:
        plan += [
            targeted(20 if thorough else 9, 8, 0.4),
            targeted(3, 30, 0.6, None if thorough else rationed(0.5)),
            Stage("apgd", partial(_apgd, rivals=9 if thorough else 2, steps=100), rationed()),
            targeted(2, 100, 1.0, rationed()),
        ]
        plan += [targeted(1, 100, softness, rationed()) for softness in (0.3, 0.1, 0.6) * (3 if thorough else 1)]
        plan.append(Stage("soft-targeted", _polish, rationed(0.2)))
    refine = partial(_refine, queries=200 if quick else 1000)
    fresh = partial(_fresh_square, queries=1000 if quick else 10_000 if thorough else 5000)
    return [
        *plan,
        Stage("smoothed", partial(_smoothed, rivals=1)),
        Stage("smoothed", partial(_smoothed, rivals=3), rationed(0.2)),
        Stage("boundary", partial(_boundary, rivals=1, rounds=1)),
        Stage("boundary", partial(_boundary, rivals=3, rounds=3), rationed(0.2)),
        without_gradients("square", refine, 0.1, 0.3, safety=2.0),
        without_gradients("square", fresh, 0 if quick else 0.015, 0 if quick else 0.045, safety=1.5),
    ]


def widened(plan: list[Stage]) -> list[Stage]:
    """After `plan` has run. Each gradient-free stage starts with the furthest reach that any of them has shown."""
    reach = max((stage.ration.reach for stage in plan if stage.gradient_free and stage.ration), default=0.0)
    return [
        replace(stage, ration=stage.in_doubt and replace(stage.in_doubt, reach=reach)) if stage.gradient_free else stage
        for stage in plan
    ]


def _untargeted(frontier: Frontier, rows: Tensor) -> Attempts:
    objective = cross_entropy(frontier.search, frontier.labels[rows])
    yield rows, annealed(objective, frontier.point[rows], frontier.ball(rows), steps=8, softness=0.3).images


def _linear(frontier: Frontier, rows: Tensor, rivals: int, estimate: bool) -> Attempts:
    count = frontier.rivals(rows, rivals).shape[1]
    for group in rows.split(max(1, GRADIENT_VALUES // (count * frontier.point[0].numel()))):
        ball, labels, targets = frontier.ball(group), frontier.labels[group], frontier.rivals(group, count)
        if estimate:
            gradients = estimated_lead_gradients(frontier.search, ball, labels, targets)
        else:
            gradients = lead_gradients(frontier.search, ball.centre, labels, targets)
        best, reached = linear_optima(frontier.search, gradients, ball, labels, targets)
        yield group, best
        frontier.leads[group] = frontier.leads[group].scatter_reduce(1, targets, reached, "amax")


def _for_each_rival(frontier: Frontier, rows: Tensor, rivals: int) -> Iterator[tuple[Tensor, Tensor]]:
    for targets in frontier.rivals(rows, rivals).unbind(1):
        if (unbroken := frontier.unbroken(rows)).any():
            yield rows[unbroken], targets[unbroken]


def _targeted(frontier: Frontier, rows: Tensor, rivals: int, steps: int, softness: float) -> Attempts:
    for group, targets in _for_each_rival(frontier, rows, rivals):
        objective, ball = margin(frontier.search, frontier.labels[group], targets), frontier.ball(group)
        yield group, annealed(objective, ball.start(frontier.generator), ball, steps, softness=softness).images


def _smoothed(frontier: Frontier, rows: Tensor, rivals: int) -> Attempts:
    """Follow the mean gradient of noisy copies. A ripple on the input gives each pixel local maxima, which cancel."""
    for group, targets in _for_each_rival(frontier, rows, rivals):
        objective, ball = margin(frontier.search, frontier.labels[group], targets), frontier.ball(group)
        point, mean = frontier.point[group], torch.zeros_like(ball.centre)
        for noise in torch.linspace(0.5, 0.15, _SMOOTHED_STEPS).tolist():
            gradient = objective.with_gradient(torch.lerp(point, ball.start(frontier.generator), noise))[1]
            mean = 0.9 * mean + unit(gradient)
            point = torch.lerp(point, ball.extreme(mean), 0.5)
        yield group, ball.extreme(mean)


def _boundary(frontier: Frontier, rows: Tensor, rivals: int, rounds: int) -> Attempts:
    for group, targets in _for_each_rival(frontier, rows, rivals):
        objective, ball = margin(frontier.search, frontier.labels[group], targets), frontier.ball(group)
        point = frontier.point[group]
        for _ in range(rounds):
            yield group, (point := across_the_boundary(objective, ball, point))


def _polish(frontier: Frontier, rows: Tensor) -> Attempts:
    """Small, nearly sharp steps from the best point so far."""
    objective = margin(frontier.search, frontier.labels[rows], frontier.rivals(rows, 1)[:, 0])
    yield (
        rows,
        annealed(objective, frontier.point[rows], frontier.ball(rows), 100, first_step=0.5, softness=0.06).images,
    )


def _apgd(frontier: Frontier, rows: Tensor, rivals: int, steps: int) -> Attempts:
    for group, targets in _for_each_rival(frontier, rows, rivals):
        objective, ball = dlr(frontier.search, frontier.labels[group], targets), frontier.ball(group)
        yield group, apgd(objective, ball.start(frontier.generator), ball, steps, stop_early=True).images


def _other_images(frontier: Frontier, rows: Tensor, donors: tuple[Tensor, Tensor]) -> Attempts:
    """Move toward an image of another class: with a large enough epsilon this beats any kind of masking."""
    images, labels = donors
    for _ in range(4):
        differs = labels != frontier.labels[rows, None]
        others = (torch.rand(differs.shape, generator=frontier.generator, device=rows.device) + differs).argmax(dim=1)
        yield rows, frontier.ball(rows).project(images[others])


def _refine(frontier: Frontier, rows: Tensor, queries: int) -> Attempts:
    objective = margin(frontier.search, frontier.labels[rows])
    yield rows, square(objective, frontier.ball(rows), frontier.generator, queries, frontier.point[rows], 1500).images


def _fresh_square(frontier: Frontier, rows: Tensor, queries: int) -> Attempts:
    objective = margin(frontier.search, frontier.labels[rows])
    yield rows, square(objective, frontier.ball(rows), frontier.generator, queries).images
