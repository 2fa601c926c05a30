"""Auto-PGD, which finds its own step size for each image."""

import torch
from torch import Tensor

from robust_cusp.attacks.found import Found, still_open
from robust_cusp.attacks.objectives import Objective, cross_entropy, dlr, leads, top_rivals
from robust_cusp.attacks.task import Task
from robust_cusp.threats.region import Region, per_image

_TARGETS = 9


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which APGD reviews its step size, each with the length of the window before it."""
    window, shrink, shortest = (max(1, int(share * steps)) for share in (0.22, 0.03, 0.06))
    found, step = {}, window
    while step <= steps:
        found[step] = window
        window = max(window - shrink, shortest)
        step += window
    return found


def apgd(objective: Objective, start: Tensor, region: Region, steps: int, stop_early: bool = False) -> Found:
    """Auto-PGD: Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
    Parameter-free Attacks"."""
    reading, gradient = objective.with_gradient(start)
    found = Found.at(start, reading)
    rows = torch.arange(len(start), device=start.device)
    images, previous, best_gradient, value = start, start, gradient, reading.value
    step, rises = 2 * region.eps, torch.zeros_like(value)
    may_stall = torch.zeros_like(reading.success)
    windows = checkpoints(steps)
    for taken in range(1, steps + 1):
        if stop_early and (kept := still_open(found, rows, taken)) is not None:
            if not len(kept):
                break
            state = (rows, images, previous, gradient, best_gradient, value, step, rises, may_stall)
            rows, images, previous, gradient, best_gradient, value, step, rises, may_stall = (t[kept] for t in state)
            objective, region = objective[kept], region[kept]

        moved = region.project(region.moved(images, gradient, step))
        if taken > 1:
            moved = region.project(images + 0.75 * (moved - images) + 0.25 * (images - previous))
        previous, images = images, moved
        reading, gradient = objective.with_gradient(images)
        better = found.keep_better(images, reading, rows, late=taken > 0.75 * steps)
        best_gradient = torch.where(per_image(better), gradient, best_gradient)
        rises, value, may_stall = rises + (reading.value > value), reading.value, may_stall & ~better

        if taken in windows:
            halve = (rises <= 0.75 * windows[taken]) | may_stall
            step, rises, may_stall = torch.where(halve, step / 2, step), torch.zeros_like(rises), ~halve
            images = torch.where(per_image(halve), found.images[rows], images)
            gradient = torch.where(per_image(halve), best_gradient, gradient)
    return found


def run(task: Task, region: Region) -> Found:
    """Cross-entropy, then DLR, then targeted DLR, each on the survivors of the last; or the one in its name."""
    view, labels, part = task.fast, task.labels, task.name.partition("-")[2]
    objectives = [cross_entropy(view, labels)] * (part in ("", "ce")) + [dlr(view, labels)] * (part in ("", "dlr"))
    if part in ("", "t"):
        rivals = top_rivals(leads(view.logits(region.centre), labels), _TARGETS)
        objectives += [dlr(view, labels, targets) for targets in rivals.unbind(1)]
    found = apgd(objectives[0], region.start(task.generator), region, task.steps)
    right = ~task.judge(found.images, region, labels).wrong
    for objective in objectives[1:]:
        if len(rows := right.nonzero()[:, 0]):
            images = apgd(objective[rows], region[rows].start(task.generator), region[rows], task.steps).images
            wrong = task.judge(images, region[rows], labels[rows]).wrong
            found.images[rows[wrong]], right[rows[wrong]] = images[wrong], False
    return found
