"""Where each image stands in the worst-case search: at the largest epsilon that has not broken it yet."""

import torch
from torch import Tensor

from robust_cusp.attacks.audit import beats_the_gradient
from robust_cusp.attacks.balls import Ball
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.ledger import Ledger
from robust_cusp.attacks.objectives import cross_entropy, leads, top_rivals
from robust_cusp.attacks.search import Search


class Frontier:
    def __init__(self, search: Search, judge: Judge, ledger: Ledger, generator: torch.Generator) -> None:
        self.search, self.judge, self.ledger, self.generator = search, judge, ledger, generator
        self.labels = ledger.labels
        self.clean_leads = leads(search.evidence(ledger.clean.images), self.labels)
        self.leads = self.clean_leads.clone()
        """The best lead that each class has reached at the image's present epsilon."""
        self.point = ledger.clean.images.clone()
        """The point that came closest."""
        self.level = ledger.level - 1
        gradient = cross_entropy(search, self.labels).with_gradient(ledger.clean.images)[1]
        self.stuck = ~gradient.flatten(1).any(dim=1)
        """The images that have no gradient."""
        self.beaten = torch.zeros_like(self.stuck)
        """The images on which random search got much further than the gradient had."""
        self.lowest = int((ledger.grid == 0).sum())

    @property
    def open(self) -> Tensor:
        return self.level >= self.lowest

    def ball(self, rows: Tensor) -> Ball:
        return self.ledger.ball(rows, self.level[rows])

    def gaps(self, rows: Tensor) -> Tensor:
        return (-self.leads[rows].amax(dim=1)).clamp_min(1e-9).where(self.unbroken(rows), 0)

    def unbroken(self, rows: Tensor) -> Tensor:
        return self.ledger.level[rows] > self.level[rows]

    def rivals(self, rows: Tensor, count: int) -> Tensor:
        return top_rivals(self.leads[rows], count)

    def record(self, rows: Tensor, images: Tensor, attack: str) -> None:
        reached = leads(self.search.evidence(images), self.labels[rows])
        best = reached.amax(dim=1)
        before = self.leads[rows].amax(dim=1)
        if attack == "square":
            self.beaten[rows] |= beats_the_gradient(self.search, self.clean_leads[rows].amax(dim=1), before, best)
        closer = best >= before
        self.point[rows[closer]] = images[closer]
        self.leads[rows] = self.leads[rows].maximum(reached)
        if (wrong := best > -self.search.slack).any():
            rows = rows[wrong]
            self.ledger.offer(rows, self.judge(images[wrong], self.ball(rows), self.labels[rows]), attack)

    def step_down(self, rows: Tensor) -> None:
        """Move broken images to their next epsilon, skipping those at which the same perturbation still works."""
        moving, stride = rows, 2
        while len(moving := moving[self.ledger.level[moving] - stride >= self.lowest]):
            ball = self.ledger.ball(moving, self.ledger.level[moving] - stride)
            judgement = self.judge(ball.project(self.ledger.best.images[moving]), ball, self.labels[moving])
            finders = self.ledger.broken_by[moving.cpu().numpy()]
            closer = self.ledger.offer(moving, judgement, "")
            self.ledger.broken_by[moving.cpu().numpy()] = finders
            moving, stride = moving[closer], 2 * stride
        self.level[rows] = self.ledger.level[rows] - 1
        self.leads[rows] = self.clean_leads[rows]
        if len(rows := rows[self.open[rows]]):
            self.point[rows] = self.ball(rows).project(self.ledger.best.images[rows])
