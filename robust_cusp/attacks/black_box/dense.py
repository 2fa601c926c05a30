"""The search by queries for small changes to many pixels. What broken and hopeless images do not need goes to the close
ones."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.oracle import Questions
from robust_cusp.attacks.black_box.scheduler import Scheduler
from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.black_box.walk import HALVINGS, PROBES, Walk
from robust_cusp.attacks.goals import is_reached
from robust_cusp.attacks.objectives import of_other_classes
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import per_image

# Shares of the allowance, and the most queries for an image.
_FIRST_SQUARE, _LAST_SQUARE, _SQUARE_QUERIES, _LAST_SQUARE_QUERIES = 0.2, 0.15, 300, 3000
_SQUARE_PAUSES = (1, 8, 18, 48, 98, 198, 498, 998)
_STARTS, _MOST_STARTS = 5, 40
# How many rounds of the walk each kind of first direction is worth.
_TRUST_IN_IMAGES, _TRUST_IN_ATTACKS = 10.0, 30.0
_WORTH_A_TRY, _NEAR = 1.15, 0.05
_VALUES_IN_A_ROUND = 4_000_000


class DenseScheduler(Scheduler):
    def _search(self, surrogates: Sequence[View]) -> None:
        self.turns = torch.zeros_like(self.everyone)
        self.walk = Walk(self.oracle, self.first.breaks.region(self.everyone, 0), self.labels, self.generator)
        has_scores = self.oracle.model.access != "labels"
        self._transfer(surrogates)
        if has_scores:
            self._square(_FIRST_SQUARE, _SQUARE_QUERIES)
        self._find_starts()
        self._walk(until_left=int(_LAST_SQUARE * self.oracle.allowance) * has_scores)
        if has_scores:
            self._square(1.0, _LAST_SQUARE_QUERIES, polish=True)
        self._walk(until_left=0)
        while self._try_directions(self.everyone, at_last=True):
            pass
        self.counts["no-start"] = int((self._survivors & self.walk.radius.isinf() & (self.turns == 0)).sum())
        self.closest = self.first.breaks.region(self.everyone, -1).extreme(self.walk.direction)

    def _take_hints(self, rows: Tensor, images: Tensor) -> None:
        self._start_from(rows, images, _TRUST_IN_ATTACKS)

    def _start_from(self, rows: Tensor, images: Tensor, trust: float) -> None:
        if len(kept := self._affordable(rows, 1 + HALVINGS)):
            self.walk.consider(kept, images[: len(kept)] - self.walk.region.centre[kept], trust)
            self._try_directions(kept)

    def _square(self, share: float, most: int, polish: bool = False) -> None:
        rows = self.everyone[self.first.open]
        if polish:  # the closer half
            gaps = self.walk.radius[rows] / self.first.next_eps[rows]
            rows = rows[gaps.argsort(stable=True)[: -(-len(rows) // 2)]]
        spare = self.confirming + 2 + HALVINGS
        if not len(rows) or (queries := min(most, int(share * self.oracle.left) // len(rows) - spare)) < 1:
            return
        region, first_query = self._frontier(rows), 4000 * polish
        images = region.extreme(self.walk.direction[rows]) if polish else region.square_start(self.generator)
        places = torch.arange(len(rows), device=rows.device)
        # In growing parts, so that each break is dated about right.
        for done, until in pairwise([0, *(end for end in _SQUARE_PAUSES if end < queries - 1), queries]):
            questions, part = Questions(self.oracle, self.labels[rows[places]]), region[places]
            found = square(questions, part, self.generator, until - done - 1, images[places], first_query + done)
            images[places], won = found.images, found.success
            self._offer(self.first, rows[places[won]], found.images[won], part[won], "square", seen=True)
            if not len(places := places[~won]):
                break
        if not polish:
            going_on = self._wanted()[rows]
            self._start_from(rows[going_on], images[going_on], _TRUST_IN_IMAGES)

    def _find_starts(self, tries: int = _STARTS) -> None:
        """Toward images that get another answer, and stripes and noise where those are lacking or lead nowhere."""
        donors, answers = self.donors
        for turn in range(_MOST_STARTS):
            rows = self.everyone[self._wanted() & (self.walk.radius.isinf() | (turn < tries - 1))]
            if not len(rows):
                return
            chosen = of_other_classes(answers, self.labels[rows], self.generator)
            everything = self.walk.region.like(self.walk.region.centre[rows], self.walk.widest[rows])
            noise = everything.square_start(self.generator) if turn % 2 else everything.start(self.generator)
            by_donor = is_reached(answers[chosen], self.labels[rows]) & (turn % _STARTS < _STARTS - 1)
            self._start_from(rows, donors[chosen].where(per_image(by_donor), noise), _TRUST_IN_IMAGES)

    def _walk(self, until_left: int) -> None:
        most = max(1, _VALUES_IN_A_ROUND // (PROBES * self.walk.direction[0].numel()))
        while len(rows := self.everyone[self._wanted() & self.walk.radius.isfinite()]):
            aim = torch.stack([goal.next_eps for goal in self.goals]).amax(dim=0)
            # What is left to gain shrinks with the rounds taken, so an image's share falls as its gap grows.
            priority = ((self.walk.radius / aim).log().clamp_min(0) + _NEAR) * (self.turns + 1)
            rows = rows[priority[rows].argsort(stable=True)[: min(most, -(-len(rows) // 2))]]
            if not len(rows := self._affordable(rows, PROBES, until_left + 2 * len(self.goals) * len(rows))):
                return
            self.walk.step(rows)
            self.turns[rows] += 1
            self._try_directions(rows)
            if len(
                rows := rows[self.walk.converged[rows]]
            ) and self.oracle.left > until_left + self.walk.patience * len(rows):
                self._try_directions(rows, at_last=True)
                self.walk.forget(rows)
                self._find_starts(tries=1)  # which may well lead to another class

    def _try_directions(self, rows: Tensor, at_last: bool = False) -> bool:
        """At the smallest epsilon that each image's radius promises, or `at_last` at the next one."""
        closer = False
        for goal in self.goals:
            radius, breaks = self.walk.radius[rows], goal.breaks
            promising = goal.open[rows] & (radius < (2 if at_last else _WORTH_A_TRY) * goal.next_eps[rows])
            if len(tried := rows[promising]):
                leeway = 1 + 0.3 * torch.rand(len(tried), generator=self.generator, device=rows.device) ** 2
                promised = torch.searchsorted(breaks.grid, radius[promising] * leeway).clamp_min(goal.lowest)
                levels = breaks.level[tried] - 1
                region = breaks.region(tried, levels if at_last else levels.minimum(promised))
                soft, hard = self.walk.point(tried, region.eps), region.extreme(self.walk.direction[tried])
                images = hard if at_last else hard.where(per_image(self.walk.rounds[tried] % 2 == 0), soft)
                closer |= self._offer(goal, tried, images, region, "boundary-walk")
        return closer
