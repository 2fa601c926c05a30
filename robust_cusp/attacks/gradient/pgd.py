"""Projected gradient descent (Madry et al.)."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from robust_cusp.attacks.found import Found
from robust_cusp.attacks.objectives import Objective, cross_entropy
from robust_cusp.attacks.task import Task
from robust_cusp.threats.region import Region

PGD_REACH = 2.5
"""All of PGD's steps together cover this many epsilons: enough to cross the ball from any start."""


def ascend(
    gradient_at: Callable[[Tensor], Tensor], images: Tensor, region: Region, steps: int, step: float | None = None
) -> Tensor:
    """The last point."""
    size = region.eps * (PGD_REACH / steps) if step is None else torch.full_like(region.eps, step)
    for _ in range(steps):
        # The gradient is taken at the image itself and the projection comes after: clamp has no gradient at its bounds.
        images = region.project(region.moved(images, gradient_at(images.detach()), size))
    return images


def pgd(objective: Objective, start: Tensor, region: Region, steps: int, step: float | None = None) -> Found:
    """It takes every step, and keeps the best point."""
    found, taken = Found.nothing(start), count()

    def gradient_at(images: Tensor) -> Tensor:
        reading, gradient = objective.with_gradient(images)
        found.keep_better(images, reading, late=next(taken) > 0.75 * steps)
        return gradient

    last = ascend(gradient_at, start, region, steps, step)
    found.keep_better(last, objective(last), late=True)
    return found


def run(task: Task, region: Region) -> Found | Tensor:
    start = region.start(task.generator) if task.settings.get("random_start", True) else region.centre
    objective, step = cross_entropy(task.fast, task.labels), task.settings.get("step_size")
    if task.settings.get("keep_best", True):
        return pgd(objective, start, region, task.steps, step)
    return ascend(lambda images: objective.with_gradient(images)[1], start, region, task.steps, step)
