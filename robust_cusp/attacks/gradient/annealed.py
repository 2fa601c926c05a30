"""The workhorse of the worst-case and adaptive attacks: from a coarse search to a fine one."""

import torch
from torch import Tensor

from robust_cusp.attacks.found import Found, still_open
from robust_cusp.attacks.objectives import Objective
from robust_cusp.threats.region import Region

Softness = tuple[float, float]
"""At the first step and at the last: see `SoftRelus`."""
SHARP: Softness = (0.0, 0.0)


def annealed(
    objective: Objective, start: Tensor, region: Region, steps: int, first_step: float = 2.0, softness: Softness = SHARP
) -> Found:
    """Steps shrink evenly from `first_step` epsilons to nothing, and an image stops when it succeeds.

    With `softness`, they follow the gradient of a smoothed network, which sharpens as they go.
    """
    rows, images, trail = torch.arange(len(start), device=start.device), start, start
    found = Found.nothing(start)
    for taken in range(steps):
        progress = taken / steps
        now = softness[0] ** (1 - progress) * softness[1] ** progress
        reading, gradient = objective.softened(now).with_gradient(images)
        found.keep_better(images, reading, rows)
        if (kept := still_open(found, rows, taken)) is not None:
            if not len(kept):
                return found
            rows, images, trail, gradient = rows[kept], images[kept], trail[kept], gradient[kept]
            objective, region = objective[kept], region[kept]
        images, trail = region.stepped(images, trail, gradient, first_step * (1 - progress))
    found.keep_better(images, objective(images), rows)
    return found
