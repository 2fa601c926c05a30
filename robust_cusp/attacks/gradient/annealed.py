"""The workhorse of the worst-case and adaptive attacks: from a coarse search to a fine one."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.attacks.found import Found
from robust_cusp.attacks.objectives import Objective
from robust_cusp.threats.region import Region

_SOFT_SHARE = 0.8
_SOFTNESS_FALL = 12


def annealed(
    objective: Objective, start: Tensor, region: Region, steps: int, first_step: float = 2.0, softness: float = 0.0
) -> Found:
    """Steps shrink from `first_step` epsilons to nothing along a cosine, and an image stops when it succeeds.

    With `softness`, the first steps follow the gradient of a smoothed network (see `SoftRelus`), which sharpens
    until the last steps follow the true one.
    """
    rows, images, found = torch.arange(len(start), device=start.device), start, Found.nothing(start)
    for taken in range(steps + 1):
        progress = taken / steps
        if taken == steps:
            reading = objective(images)
        else:
            now = softness * _SOFTNESS_FALL ** (-progress / _SOFT_SHARE) if progress < _SOFT_SHARE else 0.0
            reading, gradient = replace(objective, view=replace(objective.view, softness=now)).with_gradient(images)
        found.keep_better(images, reading, rows)
        open_ = ~reading.success
        if taken == steps or not open_.any():
            break
        if not open_.all():
            rows, images, gradient = rows[open_], images[open_], gradient[open_]
            objective, region = objective[open_], region[open_]
        step = region.eps * first_step * (1 + math.cos(math.pi * progress)) / 2
        images = region.project(region.moved(images, gradient, step))
    return found
