"""Frank-Wolfe steps with momentum, for a loss whose parts pull against each other."""

import torch
from torch import Tensor

from robust_cusp.attacks.found import Found
from robust_cusp.attacks.gradient.annealed import Softness
from robust_cusp.attacks.objectives import Objective
from robust_cusp.threats.region import Region

# More memory balances the parts more exactly, and follows a curved loss more slowly.
_MEMORY = 0.9
_FIRST_SHARE, _LAST_SHARE = 0.5, 0.05
"""Of the way to the best corner, that a step goes."""


def frank_wolfe(objective: Objective, start: Tensor, region: Region, steps: int, softness: Softness) -> Found:
    """Steps along a gradient's sign serve the parts in turn. The sum of recent gradients keeps their sizes, and so
    gives each pixel to the part that gains most from it."""
    found, images, total = Found.nothing(start), start, torch.zeros_like(start)
    for taken in range(steps):
        progress = taken / steps
        now = softness[0] ** (1 - progress) * softness[1] ** progress
        reading, gradient = objective.softened(now).with_gradient(images)
        found.keep_better(images, reading)
        total = _MEMORY * total + gradient
        share = _FIRST_SHARE ** (1 - progress) * _LAST_SHARE**progress
        images = region.project(torch.lerp(images, region.extreme(total), share))
    found.keep_better(images, objective(images))
    return found
