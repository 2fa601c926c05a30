"""The workhorse of the worst-case and adaptive attacks: from a coarse search to a fine one."""

from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.attacks.found import Found, still_open
from robust_cusp.attacks.objectives import Objective
from robust_cusp.threats.region import Region

Softness = tuple[float, float]
"""At the first step and at the last: see `SoftRelus`."""
SHARP: Softness = (0.0, 0.0)
_INERTIA = 0.3


def annealed(
    objective: Objective, start: Tensor, region: Region, steps: int, first_step: float = 2.0, softness: Softness = SHARP
) -> Found:
    """Steps shrink evenly from `first_step` epsilons to nothing, and an image stops when it succeeds.

    With `softness`, they follow the gradient of a smoothed network, which sharpens as they go.
    """
    rows, images, previous = torch.arange(len(start), device=start.device), start, start
    found = Found.nothing(start)
    for taken in range(steps):
        progress = taken / steps
        view = replace(objective.view, softness=softness[0] ** (1 - progress) * softness[1] ** progress)
        reading, gradient = replace(objective, view=view).with_gradient(images)
        found.keep_better(images, reading, rows)
        if (kept := still_open(found, rows, taken)) is not None:
            if not len(kept):
                return found
            rows, images, previous, gradient = rows[kept], images[kept], previous[kept], gradient[kept]
            objective, region = objective[kept], region[kept]
        moved = region.project(region.moved(images, gradient, region.eps * (first_step * (1 - progress))))
        previous, images = images, region.project(moved.add_(images - previous, alpha=_INERTIA))
    found.keep_better(images, objective(images), rows)
    return found
