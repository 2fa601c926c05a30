"""Where each image stands in the worst-case search: at the largest epsilon that has not broken it yet."""

import torch
from torch import Tensor

from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.checks.audit import beats_the_gradient
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.gradient.annealed import annealed
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import cross_entropy, leads, margin, top_rivals
from robust_cusp.threats.region import Region

_CLOSE_TOGETHER = 0.9
"""Where the next epsilon is more than this share of the last, the two have nearly the same worst point."""
_FOLLOWING_STEPS = 10


class Frontier:
    def __init__(self, diagnosis: Diagnosis, judge: Judge, breaks: BreakRecord, generator: torch.Generator) -> None:
        self.view, self.fast = diagnosis.exact.scale_free(), diagnosis.fast.scale_free()
        self.judge, self.breaks, self.generator, self.labels = judge, breaks, generator, breaks.labels
        self.clean_leads = leads(self.view.logits(breaks.clean.images), self.labels)
        self.leads = self.clean_leads.clone()
        """The best lead that each class has reached at the image's present epsilon."""
        self.point = breaks.clean.images.clone()
        """The point that came closest."""
        self.level = breaks.level - 1
        gradient = cross_entropy(self.view, self.labels).with_gradient(breaks.clean.images)[1]
        self.stuck = ~gradient.flatten(1).any(dim=1)
        """The images that have no gradient."""
        self.beaten = torch.zeros_like(self.stuck)
        """The images on which random search got much further than the gradient had."""
        self.suspects = torch.zeros_like(self.stuck)
        """The images that got the wide search though the others did not."""
        self.lowest = int((breaks.grid == 0).sum())

    @property
    def open(self) -> Tensor:
        return self.level >= self.lowest

    def region(self, rows: Tensor) -> Region:
        return self.breaks.region(rows, self.level[rows])

    def gaps(self, rows: Tensor, rivals: Tensor) -> Tensor:
        """How far each rival has stayed behind. Only the one that broke its image has none."""
        has_won = ~self.unbroken(rows) & (rivals == self.leads[rows].argmax(dim=1))
        return (-self.leads[rows, rivals]).clamp_min(1e-9).where(~has_won, 0)

    def unbroken(self, rows: Tensor) -> Tensor:
        return self.breaks.level[rows] > self.level[rows]

    def rivals(self, rows: Tensor, count: int) -> Tensor:
        return top_rivals(self.leads[rows], count)

    def record(self, rows: Tensor, images: Tensor, attack: str) -> None:
        """A row may come several times, once for each rival."""
        reached, before = leads(self.view.logits(images), self.labels[rows]), self.leads.amax(dim=1)
        self.leads.scatter_reduce_(0, rows[:, None].expand_as(reached), reached, "amax")
        places = _best_of_each(rows, best := reached.amax(dim=1))
        rows, images, best = rows[places], images[places], best[places]
        # Under a sparse threat, random search is a match for a sound gradient.
        if attack == "square" and self.breaks.threat.kind == "dense":
            self.beaten[rows] |= beats_the_gradient(self.view, self.clean_leads[rows].amax(dim=1), before[rows], best)
        closer = (best >= before[rows]).nonzero()[:, 0]
        self.point[rows[closer]] = images[closer]
        if len(wrong := (best > -self.view.slack).nonzero()[:, 0]):
            rows = rows[wrong]
            self.breaks.offer(rows, self.judge(images[wrong], self.region(rows), self.labels[rows]), attack)

    def step_down(self, rows: Tensor) -> None:
        """Move broken images to their next epsilon. Each break is first followed down the grid, in strides that
        double until one fails and then halve, so that the work grows with the logarithm of the grid's size."""
        moving, stride, growing = rows, torch.full_like(rows, 2), torch.ones_like(rows, dtype=torch.bool)
        while len(kept := ((stride > 0) & (self.breaks.level[moving] > self.lowest)).nonzero()[:, 0]):
            moving, stride, growing = moving[kept], stride[kept], growing[kept]
            closer, followed = self._follow(moving, (self.breaks.level[moving] - stride).clamp_min(self.lowest))
            growing &= closer
            stride = torch.where(growing, 2 * stride, stride // 2 * followed)
        self.level[rows] = self.breaks.level[rows] - 1
        self.leads[rows] = self.clean_leads[rows]
        if len(rows := rows[self.open[rows]]):
            self.point[rows] = self.region(rows).project(self.breaks.best.images[rows])

    def _follow(self, rows: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Try each break at a smaller epsilon. Returns where it held, and where the grid is fine enough that it was
        given small steps for that; on a coarse one the stages do better."""
        breaks, region = self.breaks, self.breaks.region(rows, levels)
        images, present = region.project(breaks.best.images[rows]), breaks.level[rows]
        is_fine = breaks.grid[present - 1] > _CLOSE_TOGETHER * breaks.grid[present]
        if len(near := is_fine.nonzero()[:, 0]):
            objective = margin(self.view, self.labels[rows[near]], breaks.best.prediction[rows[near]].clamp_min(0))
            images[near] = annealed(objective, images[near], region[near], _FOLLOWING_STEPS, 0.5, (0.06, 0.01)).images
        finders = breaks.broken_by[rows.cpu().numpy()]
        closer = breaks.offer(rows, self.judge(images, region, self.labels[rows]), "")
        breaks.broken_by[rows.cpu().numpy()] = finders
        return closer, is_fine


def _best_of_each(rows: Tensor, values: Tensor) -> Tensor:
    """For each distinct row, the place of its largest value."""
    order = values.argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    return order[rows[order].diff(prepend=rows.new_full((1,), -1)) != 0]
