"""Where each image stands in the worst-case search: at the largest epsilon that has not broken it yet."""

import torch
from torch import Tensor

from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.checks.audit import beats_the_gradient
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import cross_entropy, leads, top_rivals
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region


class Frontier:
    def __init__(self, view: View, judge: Judge, breaks: BreakRecord, generator: torch.Generator) -> None:
        self.view, self.judge, self.breaks, self.generator = view, judge, breaks, generator
        self.labels = breaks.labels
        self.clean_leads = leads(view.logits(breaks.clean.images), self.labels)
        self.leads = self.clean_leads.clone()
        """The best lead that each class has reached at the image's present epsilon."""
        self.point = breaks.clean.images.clone()
        """The point that came closest."""
        self.level = breaks.level - 1
        gradient = cross_entropy(view, self.labels).with_gradient(breaks.clean.images)[1]
        self.stuck = ~gradient.flatten(1).any(dim=1)
        """The images that have no gradient."""
        self.beaten = torch.zeros_like(self.stuck)
        """The images on which random search got much further than the gradient had."""
        self.lowest = int((breaks.grid == 0).sum())

    @property
    def open(self) -> Tensor:
        return self.level >= self.lowest

    def region(self, rows: Tensor) -> Region:
        return self.breaks.region(rows, self.level[rows])

    def gaps(self, rows: Tensor) -> Tensor:
        return (-self.leads[rows].amax(dim=1)).clamp_min(1e-9).where(self.unbroken(rows), 0)

    def unbroken(self, rows: Tensor) -> Tensor:
        return self.breaks.level[rows] > self.level[rows]

    def rivals(self, rows: Tensor, count: int) -> Tensor:
        return top_rivals(self.leads[rows], count)

    def record(self, rows: Tensor, images: Tensor, attack: str) -> None:
        reached = leads(self.view.logits(images), self.labels[rows])
        best = reached.amax(dim=1)
        before = self.leads[rows].amax(dim=1)
        if attack == "square":
            self.beaten[rows] |= beats_the_gradient(self.view, self.clean_leads[rows].amax(dim=1), before, best)
        closer = best >= before
        self.point[rows[closer]] = images[closer]
        self.leads[rows] = self.leads[rows].maximum(reached)
        if (wrong := best > -self.view.slack).any():
            rows = rows[wrong]
            self.breaks.offer(rows, self.judge(images[wrong], self.region(rows), self.labels[rows]), attack)

    def step_down(self, rows: Tensor) -> None:
        """Move broken images to their next epsilon, skipping those at which the same perturbation still works."""
        moving, stride = rows, 2
        while len(moving := moving[self.breaks.level[moving] - stride >= self.lowest]):
            region = self.breaks.region(moving, self.breaks.level[moving] - stride)
            judgement = self.judge(region.project(self.breaks.best.images[moving]), region, self.labels[moving])
            finders = self.breaks.broken_by[moving.cpu().numpy()]
            closer = self.breaks.offer(moving, judgement, "")
            self.breaks.broken_by[moving.cpu().numpy()] = finders
            moving, stride = moving[closer], 2 * stride
        self.level[rows] = self.breaks.level[rows] - 1
        self.leads[rows] = self.clean_leads[rows]
        if len(rows := rows[self.open[rows]]):
            self.point[rows] = self.region(rows).project(self.breaks.best.images[rows])
