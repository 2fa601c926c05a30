"""The attacks that the worst-case search can send to an image, cheapest first."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.budget import Budget
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.gradient.annealed import annealed
from robust_cusp.attacks.gradient.apgd import apgd
from robust_cusp.attacks.gradient.linear import across_the_boundary, estimated_leads, estimated_optima, linear_optima
from robust_cusp.attacks.objectives import cross_entropy, dlr, margin, of_other_classes
from robust_cusp.attacks.worst_case.frontier import Frontier
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import unit

Attempts = Iterator[tuple[Tensor, Tensor]]
"""Rows, and a candidate image for each. The scheduler records each attempt before it asks for the next."""

_FEWEST_BUDGETED = 50
_SMOOTHED_STEPS = 12


@dataclass(frozen=True)
class Stage:
    name: str
    attempts: Callable[[Frontier, Tensor], Attempts]
    budget: Budget | None = None
    """None sends it every image."""
    gradient_free: bool = False
    """Images without a usable gradient get it whatever the budget says."""
    in_doubt: Budget | None = None
    """For a gradient-free stage, the budget once gradients are in doubt."""


def stages(effort: str, diagnosis: Diagnosis, images: int) -> list[Stage]:
    quick, thorough = effort == "quick", effort == "thorough"

    def budgeted(share: float = 0.12, safety: float = 3.0) -> Budget:
        scale = 3 if thorough else 0.5 if quick else 1
        return Budget(math.ceil(scale * share * max(images, _FEWEST_BUDGETED)), safety * math.sqrt(scale))

    def targeted(rivals: int, steps: int, softness: float, budget: Budget | None = None) -> Stage:
        return Stage("soft-targeted", partial(_targeted, rivals=rivals, steps=steps, softness=softness), budget)

    def without_gradients(
        name: str, attempts: Callable[[Frontier, Tensor], Attempts], share: float, in_doubt: float, safety: float
    ) -> Stage:
        budget, wider = (None if diagnosis.masked else budgeted(part, safety) for part in (share, in_doubt))
        return Stage(name, attempts, budget, gradient_free=True, in_doubt=wider)

    plan = [
        Stage("soft-pgd", _untargeted),
        Stage("linear", partial(_linear, rivals=9 if quick else 1000 if thorough else 100, optima=linear_optima)),
    ]
    estimated, donated = (
        partial(_linear, rivals=20, optima=estimated_optima),
        partial(_other_images, donors=diagnosis.probe),
    )
    plan += [
        Stage("other-image", donated, budgeted(0), gradient_free=True),
        without_gradients("finite-differences", estimated, 0, 0.12, safety=3.0),
    ]
    if quick:
        plan += [targeted(2, 15, 0.5), Stage("apgd", partial(_apgd, rivals=1, steps=20), budgeted())]
    else:
        plan += [
            targeted(20 if thorough else 9, 8, 0.4),
            targeted(3, 30, 0.6, None if thorough else budgeted(0.5)),
            Stage("apgd", partial(_apgd, rivals=9 if thorough else 2, steps=100), budgeted()),
            targeted(2, 100, 1.0, budgeted()),
        ]
        plan += [targeted(1, 100, softness, budgeted()) for softness in (0.3, 0.1, 0.6) * (3 if thorough else 1)]
        plan.append(Stage("soft-targeted", _polish, budgeted(0.2)))
    plan += [
        Stage("soft-targeted", partial(_targeted, rivals=3, steps=30, softness=0.0, view=view), budgeted(0.5))
        for view in diagnosis.others
    ]
    refine = partial(_refine, queries=200 if quick else 1000)
    fresh = partial(_fresh_square, queries=1000 if quick else 10_000 if thorough else 5000)
    return [
        *plan,
        Stage("smoothed", partial(_smoothed, rivals=1)),
        Stage("smoothed", partial(_smoothed, rivals=3), budgeted(0.2)),
        Stage("boundary", partial(_boundary, rivals=1, rounds=1)),
        Stage("boundary", partial(_boundary, rivals=3, rounds=3), budgeted(0.2)),
        # A bridge is only the mean slope of what it spans.
        Stage("finite-differences", _estimated_step, budgeted(0.01 * diagnosis.bridged)),
        without_gradients("square", refine, 0.1, 0.3, safety=2.0),
        without_gradients("square", fresh, 0 if quick else 0.015, 0 if quick else 0.045, safety=1.5),
    ]


def widened(plan: list[Stage]) -> list[Stage]:
    """After `plan` has run. Each gradient-free stage starts with the furthest reach that any of them has shown."""
    reach = max((stage.budget.reach for stage in plan if stage.gradient_free and stage.budget), default=0.0)
    return [
        replace(stage, budget=stage.in_doubt and replace(stage.in_doubt, reach=reach)) if stage.gradient_free else stage
        for stage in plan
    ]


def _untargeted(frontier: Frontier, rows: Tensor) -> Attempts:
    objective = cross_entropy(frontier.view, frontier.labels[rows])
    yield rows, annealed(objective, frontier.point[rows], frontier.region(rows), steps=8, softness=0.3).images


def _linear(frontier: Frontier, rows: Tensor, rivals: int, optima: Callable[..., tuple[Tensor, Tensor]]) -> Attempts:
    targets = frontier.rivals(rows, rivals)
    best, reached = optima(frontier.view, frontier.region(rows), frontier.labels[rows], targets)
    yield rows, best
    frontier.leads[rows] = frontier.leads[rows].scatter_reduce(1, targets, reached, "amax")


def _for_each_rival(frontier: Frontier, rows: Tensor, rivals: int) -> Iterator[tuple[Tensor, Tensor]]:
    for targets in frontier.rivals(rows, rivals).unbind(1):
        if (unbroken := frontier.unbroken(rows)).any():
            yield rows[unbroken], targets[unbroken]


def _targeted(
    frontier: Frontier, rows: Tensor, rivals: int, steps: int, softness: float, view: View | None = None
) -> Attempts:
    for group, targets in _for_each_rival(frontier, rows, rivals):
        objective, region = margin(view or frontier.view, frontier.labels[group], targets), frontier.region(group)
        yield group, annealed(objective, region.start(frontier.generator), region, steps, softness=softness).images


def _smoothed(frontier: Frontier, rows: Tensor, rivals: int) -> Attempts:
    """Follow the mean gradient of noisy copies. A ripple on the input gives each pixel local maxima, which cancel."""
    for group, targets in _for_each_rival(frontier, rows, rivals):
        objective, region = margin(frontier.view, frontier.labels[group], targets), frontier.region(group)
        point, mean = frontier.point[group], torch.zeros_like(region.centre)
        for noise in torch.linspace(0.5, 0.15, _SMOOTHED_STEPS).tolist():
            gradient = objective.with_gradient(torch.lerp(point, region.start(frontier.generator), noise))[1]
            mean = 0.9 * mean + unit(gradient)
            point = torch.lerp(point, region.extreme(mean), 0.5)
        yield group, region.extreme(mean)


def _boundary(frontier: Frontier, rows: Tensor, rivals: int, rounds: int) -> Attempts:
    for group, targets in _for_each_rival(frontier, rows, rivals):
        objective, region = margin(frontier.view, frontier.labels[group], targets), frontier.region(group)
        point = frontier.point[group]
        for _ in range(rounds):
            yield group, (point := across_the_boundary(objective, region, point))


def _estimated_step(frontier: Frontier, rows: Tensor) -> Attempts:
    """From the best point so far."""
    region, point = frontier.region(rows), frontier.point[rows]
    gradients = estimated_leads(
        frontier.view.on_real_values(), region, point, frontier.labels[rows], frontier.rivals(rows, 1)
    )
    furthest = region.extreme(torch.cat(list(gradients)))
    for share in (1.0, 0.5, 0.25):
        yield rows, torch.lerp(point, furthest, share)


def _polish(frontier: Frontier, rows: Tensor) -> Attempts:
    """Small, nearly sharp steps from the best point so far."""
    objective = margin(frontier.view, frontier.labels[rows], frontier.rivals(rows, 1)[:, 0])
    yield (
        rows,
        annealed(objective, frontier.point[rows], frontier.region(rows), 100, first_step=0.5, softness=0.06).images,
    )


def _apgd(frontier: Frontier, rows: Tensor, rivals: int, steps: int) -> Attempts:
    for group, targets in _for_each_rival(frontier, rows, rivals):
        objective, region = dlr(frontier.view, frontier.labels[group], targets), frontier.region(group)
        yield group, apgd(objective, region.start(frontier.generator), region, steps, stop_early=True).images


def _other_images(frontier: Frontier, rows: Tensor, donors: tuple[Tensor, Tensor]) -> Attempts:
    """Move toward an image of another class: with a large enough epsilon this beats any kind of masking."""
    images, labels = donors
    for _ in range(4):
        others = of_other_classes(labels, frontier.labels[rows], frontier.generator)
        yield rows, frontier.region(rows).project(images[others])


def _refine(frontier: Frontier, rows: Tensor, queries: int) -> Attempts:
    objective = margin(frontier.view.on_real_values(), frontier.labels[rows])
    yield rows, square(objective, frontier.region(rows), frontier.generator, queries, frontier.point[rows], 1500).images


def _fresh_square(frontier: Frontier, rows: Tensor, queries: int) -> Attempts:
    objective = margin(frontier.view.on_real_values(), frontier.labels[rows])
    yield rows, square(objective, frontier.region(rows), frontier.generator, queries).images
