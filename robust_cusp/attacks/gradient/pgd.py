"""FGSM, FGM and PGD."""

import torch
from torch import Tensor

from robust_cusp.attacks.found import Found
from robust_cusp.attacks.objectives import Objective
from robust_cusp.threats.region import Region, per_image

PGD_REACH = 2.5
"""All of PGD's steps together cover this many epsilons: enough to cross the ball from any start (Madry et al.)."""


def one_step(gradient: Tensor, region: Region) -> Tensor:
    """FGSM in an L-inf ball, FGM in an L2 one. The gradient is the clean image's, so one serves every epsilon."""
    return (region.centre + per_image(region.eps) * region.direction(gradient)).clamp(0, 1)


def pgd(objective: Objective, start: Tensor, region: Region, steps: int, step_share: float | None = None) -> Found:
    """Projected gradient ascent with steps of `step_share` epsilon. It takes every step and keeps the best point."""
    step = per_image(region.eps) * (PGD_REACH / steps if step_share is None else step_share)
    images = start
    reading, gradient = objective.with_gradient(images)
    found = Found.at(images, reading)
    for taken in range(1, steps + 1):
        # The gradient is taken at the image itself and the projection comes after: clamp has no gradient at its bounds.
        images = region.project(torch.addcmul(images, step, region.direction(gradient)))
        if taken < steps:
            reading, gradient = objective.with_gradient(images)
        else:
            reading = objective(images)
        found.keep_better(images, reading, late=taken > 0.75 * steps)
    return found
