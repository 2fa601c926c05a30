"""One scheduler for every query to a black box. What broken and hopeless images do not need goes to the close ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.oracle import Oracle, Questions
from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.black_box.transfer import attempts, jittered, transferred
from robust_cusp.attacks.black_box.walk import HALVINGS, PROBES, Walk
from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import of_other_classes
from robust_cusp.attacks.registry import ATTACKS, DEFAULT_QUERIES
from robust_cusp.attacks.task import Task
from robust_cusp.models.views.view import View
from robust_cusp.runtime.context import NoJournal
from robust_cusp.threats.region import Region, per_image
from robust_cusp.threats.registry import THREATS

# Shares of the allowance, and the most queries for an image.
_FIRST_SQUARE, _LAST_SQUARE, _SQUARE_QUERIES, _LAST_SQUARE_QUERIES = 0.2, 0.15, 300, 3000
_SQUARE_PAUSES = (1, 8, 18, 48, 98, 198, 498, 998)
_STARTS, _MOST_STARTS = 5, 40
_FEW_EPSILONS, _JITTERS = 4, 200
# How many rounds of the walk each kind of first direction is worth.
_TRUST_IN_IMAGES, _TRUST_IN_ATTACKS = 10.0, 30.0
_WORTH_A_TRY, _NEAR = 1.15, 0.05
_VALUES_IN_A_ROUND = 4_000_000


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
        idle = (region.snap(moved) == image).flatten(1).all(dim=1) if in_8_bits else breaks.grid == 0
        found_after = torch.where(breaks.clean.wrong[:, None], 0.0, torch.nan).repeat(1, len(breaks.grid))
        return cls(breaks, in_8_bits, found_after, int(idle.sum()))

    @property
    def open(self) -> Tensor:
        return self.breaks.level > self.lowest

    @property
    def next_eps(self) -> Tensor:
        return self.breaks.grid[self.breaks.level - 1].where(self.open, 0)


class Scheduler:
    def __init__(
        self,
        oracle: Oracle,
        judge: Judge,
        goals: Sequence[Goal],
        donors: tuple[Tensor, Tensor],
        generator: torch.Generator,
    ) -> None:
        """The first goal is that of float images. `donors` are images, and the model's answers to them."""
        self.donors, self.turns = donors, torch.zeros_like(goals[0].breaks.level)
        self.oracle, self.judge, self.goals, self.generator = oracle, judge, goals, generator
        self.first, self.labels = goals[0], goals[0].breaks.labels
        self.everyone = torch.arange(len(self.labels), device=self.labels.device)
        self.walk = Walk(oracle, self.first.breaks.region(self.everyone, 0), self.labels, generator)
        self.counts = Counter[str]()
        self.confirming = judge.model.judged_draws

    def run(self, surrogates: Sequence[View]) -> None:
        has_scores = self.oracle.model.access != "labels"
        try:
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
        except BaseException:
            self.oracle.save()
            raise
        survivors = self.first.breaks.level == len(self.first.breaks.grid)
        self.counts["no-start"] = int((survivors & self.walk.radius.isinf() & (self.turns == 0)).sum())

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

    def _start_from(self, rows: Tensor, images: Tensor, trust: float) -> None:
        if len(kept := self._affordable(rows, 1 + HALVINGS)):
            self.walk.consider(kept, images[: len(kept)] - self.walk.region.centre[kept], trust)
            self._try_directions(kept)

    def _transfer(self, surrogates: Sequence[View]) -> None:
        closest, lead = self.walk.region.centre.clone(), torch.full_like(self.walk.radius, -torch.inf)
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
                    self._start_from(rows[broken], images[broken], _TRUST_IN_ATTACKS)
                rows = rows[broken & self.first.open[rows]]
        rows = self.everyone[self.first.open & lead.isfinite()]
        rows = rows[lead[rows].abs().argsort(stable=True)]
        near, levels = rows[: -(-len(rows) // 4)], self.first.breaks.level.clone()
        for _ in range(min(_JITTERS, self.oracle.left // (2 * len(near) + 1))):
            if len(near := near[self.first.breaks.level[near] == levels[near]]):
                region = self._frontier(near)
                self._offer(self.first, near, jittered(closest[near], region, self.generator), region, "surrogate")
        rows = rows[self._wanted()[rows]]
        self._start_from(rows, closest[rows], _TRUST_IN_ATTACKS)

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

    def _wanted(self) -> Tensor:
        return torch.stack([goal.open for goal in self.goals]).any(dim=0)

    def _find_starts(self, tries: int = _STARTS) -> None:
        """Toward images that get another answer, and stripes and noise where those are lacking or lead nowhere."""
        donors, answers = self.donors
        for turn in range(_MOST_STARTS):
            rows = self.everyone[self._wanted() & (self.walk.radius.isinf() | (turn < tries - 1))]
            if not len(rows):
                return
            chosen = of_other_classes(answers, self.labels[rows], self.generator)
            everything = self.walk.region.around(self.walk.region.centre[rows], self.walk.widest[rows])
            noise = everything.square_start(self.generator) if turn % 2 else everything.start(self.generator)
            by_donor = (answers[chosen] != self.labels[rows]) & (turn % _STARTS < _STARTS - 1)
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


def run(task: Task, region: Region) -> Tensor:
    """At one epsilon, with no more than the attack's own access. Each survivor gives its closest try."""
    judge = Judge(replace(task.judge.model, access=ATTACKS[task.name].access))
    clean = judge.read(region.centre, task.labels)
    breaks = BreakRecord(clean, task.labels, THREATS[task.threat], [task.eps])
    oracle = Oracle(judge.model, (task.settings.get("queries", DEFAULT_QUERIES) - 1) * len(region), NoJournal())
    scheduler = Scheduler(oracle, judge, [Goal.of(breaks)], (clean.images, clean.prediction), task.generator)
    scheduler.run([])
    return breaks.best.images.where(per_image(breaks.level == 0), region.extreme(scheduler.walk.direction))
