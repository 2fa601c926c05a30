"""What every search by queries shares: its allowance, the breaks that it has found, and attacks on surrogates."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.oracle import Oracle
from robust_cusp.attacks.black_box.transfer import attempts, transferred
from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.judge import Judge
from robust_cusp.models.queries.budget import LimitReached
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region, per_image

_FEW_EPSILONS, _JITTERS, _JITTERED_SHARE = 4, 200, 0.005


@dataclass(frozen=True)
class Goal:
    """A record of breaks to fill."""

    breaks: BreakRecord
    in_8_bits: bool
    found_after: Tensor
    """For each image and epsilon, the mean queries for an image that had been made when it broke."""
    lowest: int
    """The first epsilon that allows any change."""

    @classmethod
    def of(cls, breaks: BreakRecord, in_8_bits: bool = False) -> "Goal":
        image = breaks.clean.images[:1].expand(len(breaks.grid), -1, -1, -1)
        region = breaks.threat.around(image, breaks.grid)
        moved = region.extreme(0.5 - image + 1e-3)
        idle = (
            (region.snap(moved) == image).flatten(1).all(dim=1)
            if in_8_bits and breaks.threat.kind != "poses"
            else breaks.grid == 0
        )
        found_after = torch.where(breaks.clean.wrong[:, None], 0.0, torch.nan).repeat(1, len(breaks.grid))
        return cls(breaks, in_8_bits, found_after, int(idle.sum()))

    @property
    def open(self) -> Tensor:
        return self.breaks.level > self.lowest

    @property
    def next_eps(self) -> Tensor:
        return self.breaks.grid[self.breaks.level - 1].where(self.open, 0)


class Scheduler(ABC):
    def __init__(
        self,
        oracle: Oracle,
        judge: Judge,
        goals: Sequence[Goal],
        donors: tuple[Tensor, Tensor],
        generator: torch.Generator,
        effort: str = "standard",
    ) -> None:
        """The first goal is that of float images. `donors` are images, and the model's answers to them."""
        self.oracle, self.judge, self.goals, self.donors = oracle, judge, goals, donors
        self.generator, self.effort = generator, effort
        self.first, self.labels = goals[0], goals[0].breaks.labels
        self.everyone = torch.arange(len(self.labels), device=self.labels.device)
        self.counts = Counter[str]()
        self.confirming = judge.model.judged_draws
        self.closest = self.first.breaks.clean.images.clone()
        """For each image, its best try."""

    def run(self, surrogates: Sequence[View]) -> None:
        with suppress(LimitReached):  # failed calls have spent what the search had planned with
            self._search(surrogates)

    @abstractmethod
    def _search(self, surrogates: Sequence[View]) -> None: ...

    def _take_hints(self, rows: Tensor, images: Tensor) -> None:
        """Images that came close on a surrogate."""
        self.closest[rows] = images

    @property
    def _survivors(self) -> Tensor:
        return self.first.breaks.level == len(self.first.breaks.grid)

    def _affordable(self, rows: Tensor, each: int, until_left: int = 0) -> Tensor:
        return rows[: max(0, self.oracle.left - until_left) // each]

    def _offer(self, goal: Goal, rows: Tensor, images: Tensor, region: Region, name: str, seen: bool = False) -> bool:
        """Ask about these images, unless they were `seen` to be wrong, and have the judge confirm the breaks."""
        if not len(rows):
            return False
        images = region.snap(images) if goal.in_8_bits else images
        places = self._affordable(region.contains(images).nonzero()[:, 0], self.confirming + (not seen))
        if len(places) and not seen:
            places = places[self.oracle.leads(images[places], self.labels[rows[places]]) > 0]
        if not len(places):
            return False
        rows, judgement = rows[places], self.judge(images[places], region[places], self.labels[rows[places]])
        self.oracle.count(self.confirming * len(rows))
        self.counts.update({"asked twice": len(rows), "changed its answer": int((~judgement.wrong).sum())})
        closer = goal.breaks.offer(rows, judgement, name).any()
        if goal is not self.first:
            self.first.breaks.offer(rows, judgement, name)
        for each in self.goals:
            broken = torch.arange(len(each.breaks.grid), device=rows.device) >= each.breaks.level[:, None]
            each.found_after[broken & each.found_after.isnan()] = 1 + self.oracle.used / len(self.labels)
        for other in (other for other in self.goals[1:] if goal is self.first):
            new = other.breaks.level[rows] > goal.breaks.level[rows]
            self._offer(other, rows[new], judgement.images[new], region[places][new], name)
        return bool(closer)

    def _frontier(self, rows: Tensor) -> Region:
        return self.first.breaks.region(rows, self.first.breaks.level[rows] - 1)

    def _wanted(self) -> Tensor:
        return torch.stack([goal.open for goal in self.goals]).any(dim=0)

    def _transfer(self, surrogates: Sequence[View]) -> None:
        closest = self.first.breaks.clean.images.clone()
        lead = closest.new_full((len(closest),), -torch.inf)
        for number, attempt in enumerate(attempts(surrogates)):
            rows = self.everyone[self.first.open]
            while len(rows := self._affordable(rows, 2)):
                region, levels = self._frontier(rows), self.first.breaks.level[rows]
                images, reached = transferred(surrogates, attempt, region, self.labels[rows], self.generator)
                self._offer(self.first, rows, images, region, "surrogate")
                closest[rows] = images.where(per_image(reached > lead[rows]), closest[rows])
                broken = self.first.breaks.level[rows] < levels
                lead[rows] = lead[rows].maximum(reached).where(~broken, -torch.inf)
                if number < len(surrogates) and len(self.first.breaks.grid) > _FEW_EPSILONS:  # to skip most of them
                    self._take_hints(rows[broken], images[broken])
                rows = rows[broken & self.first.open[rows]]
        rows = self.everyone[self.first.open & lead.isfinite()]
        rows = rows[lead[rows].abs().argsort(stable=True)]
        near, levels = rows[: -(-len(rows) // 4)], self.first.breaks.level.clone()
        for _ in range(min(_JITTERS, self.oracle.left // (2 * len(near) + 1))):
            if len(near := near[self.first.breaks.level[near] == levels[near]]):
                region = self._frontier(near)
                # Nearly as good on the surrogate. But a quantised model rounds it otherwise, and may tip over.
                jittered = region.redrawn(closest[near], _JITTERED_SHARE, self.generator)
                self._offer(self.first, near, jittered, region, "surrogate")
        rows = rows[self._wanted()[rows]]
        self._take_hints(rows, closest[rows])
