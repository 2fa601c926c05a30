"""The attack that knows about the detector: it looks for images that are wrong and under the alarm threshold."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_cusp.attacks.annealed import annealed
from robust_cusp.attacks.balls import Ball
from robust_cusp.attacks.checks import Diagnosis
from robust_cusp.attacks.evasion import Alarm, blended, selective
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.judge import Judge, Verdict
from robust_cusp.attacks.objectives import Objective, leads
from robust_cusp.attacks.rationing import Ration
from robust_cusp.attacks.search import Search
from robust_cusp.attacks.square import square


@dataclass(frozen=True)
class Budget:
    steps: int
    rivals: int
    retried_rivals: int
    blended_steps: int
    queries: int
    probes: int


BUDGETS = {
    "quick": Budget(steps=10, rivals=3, retried_rivals=1, blended_steps=15, queries=500, probes=4),
    "standard": Budget(steps=15, rivals=9, retried_rivals=2, blended_steps=30, queries=2000, probes=8),
    "thorough": Budget(steps=50, rivals=20, retried_rivals=5, blended_steps=100, queries=5000, probes=32),
}
_SCREEN_STEPS = 4
_SAFETY = 2.0
_SOFTNESS = 0.4


class Adaptive:
    """Call `attack` with growing balls: each image keeps the quietest wrong version found at any of them."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        judge: Judge,
        alarm: Alarm,
        clean: Verdict,
        labels: Tensor,
        effort: str,
        generator: torch.Generator,
    ) -> None:
        self.exact, self.fast = diagnosis.exact.scale_free(), diagnosis.fast.scale_free()
        self.needs_square = diagnosis.masked or not alarm.has_gradient
        self.judge, self.alarm, self.labels, self.generator = judge, alarm, labels, generator
        self.budget = BUDGETS[effort]
        self.best = clean.copy()
        self.everyone = torch.arange(len(labels), device=labels.device)

    def attack(self, ball: Ball, seeds: list[Verdict]) -> Verdict:
        """`seeds` are other attacks' results in this ball, PGD's first. The result is never weaker than any of them."""
        for seed in seeds:
            self._keep_quieter(self.everyone, seed)
        if not (ball.eps > 0).any():
            return self.best
        self.ball = ball
        self.rations: dict[str, Ration] = defaultdict(lambda: Ration(self.budget.probes, _SAFETY))
        self.point = self.best.images.where(self.best.wrong.view(-1, 1, 1, 1), seeds[0].images)
        self.value = torch.full_like(ball.eps, -torch.inf)
        self.target = self.labels.clone()

        rows = self.everyone[~self._below(self.alarm.floor)]
        if len(rows):
            ahead = leads(self.fast.evidence(self.point[rows]), self.labels[rows])
            self._selective(rows, ahead.argmax(dim=1), self.point[rows], self.budget.steps)
        self._rationed("rivals", self._try_rivals)
        self._rationed("blended", self._blend)
        self._rationed("square", self._square)
        return self.best

    def _below(self, limit: Tensor) -> Tensor:
        return self.best.wrong & (self.best.scores[self.alarm.name] <= limit)

    def _keep_quieter(self, rows: Tensor, verdict: Verdict) -> None:
        name = self.alarm.name
        better = verdict.wrong & (~self.best.wrong[rows] | (verdict.scores[name] < self.best.scores[name][rows]))
        self.best[rows[better]] = verdict[better]

    def _gaps(self) -> Tensor:
        """The margin left on images that are still right; for flagged ones, how far the score is from the threshold."""
        return (1 - self.value).clamp_min(1e-6).where(~self._below(self.alarm.threshold), 0)

    def _rationed(self, stage: str, run: Callable[[Tensor], None]) -> None:
        # Flagged images and unbroken ones stall for different reasons, so each group has a ration of its own.
        for group, members in (("flagged", self.best.wrong.clone()), ("unbroken", ~self.best.wrong)):
            ration, waiting = self.rations[f"{stage} {group}"], self.everyone[members & (self._gaps() > 0)]
            unrationed = self.needs_square if stage == "square" else group == "flagged"
            if stage == "square" and group == "unbroken" and not unrationed:
                continue
            while len(waiting):
                gaps = self._gaps()[waiting]
                admitted = torch.ones_like(gaps, dtype=torch.bool) if unrationed else ration.admit(gaps)
                if not admitted.any():
                    break
                rows, waiting = waiting[admitted], waiting[~admitted]
                run(rows)
                ration.record(gaps[admitted], self._gaps()[rows])

    def _objective(self, search: Search, rows: Tensor, targets: Tensor) -> Objective:
        return selective(search, self.alarm[rows], self.labels[rows], targets)

    def _record(self, rows: Tensor, targets: Tensor, found: Found) -> None:
        better = found.value > self.value[rows]
        self.point[rows[better]], self.value[rows[better]] = found.images[better], found.value[better]
        self.target[rows[better]] = targets[better]
        if (wrong := found.value > 0).any():
            rows = rows[wrong]
            self._keep_quieter(rows, self.judge(found.images[wrong], self.ball[rows], self.labels[rows]))

    def _selective(self, rows: Tensor, targets: Tensor, start: Tensor, steps: int, softness: float = 0.0) -> Found:
        objective = self._objective(self.fast, rows, targets)
        found = annealed(objective, start, self.ball[rows], steps, first_step=1.0, softness=softness)
        self._record(rows, targets, found)
        return found

    def _try_rivals(self, rows: Tensor) -> None:
        """A few steps toward each likely class, then a full run toward those that came furthest."""
        ball, ahead = self.ball[rows], leads(self.fast.evidence(self.ball.centre[rows]), self.labels[rows])
        rivals = ahead.topk(min(self.budget.rivals, ahead.shape[1] - 1), dim=1).indices
        progress = torch.full_like(rivals, -torch.inf, dtype=torch.float32)
        for rank, targets in enumerate(rivals.unbind(1)):
            if (open_ := ~self._below(self.alarm.threshold)[rows]).any():
                found = self._selective(rows[open_], targets[open_], ball.centre[open_], _SCREEN_STEPS)
                progress[open_, rank] = found.value
        promising = rivals.gather(1, progress.topk(min(self.budget.retried_rivals, rivals.shape[1]), dim=1).indices)
        for targets in promising.unbind(1):
            if (open_ := ~self._below(self.alarm.floor)[rows]).any():
                start = ball[open_].start(self.generator)
                self._selective(rows[open_], targets[open_], start, self.budget.steps, _SOFTNESS)

    def _blend(self, rows: Tensor) -> None:
        targets = self.target[rows]
        objective = self._objective(self.exact, rows, targets)
        guide = self.alarm.guide if self.needs_square else self.alarm.score
        self._record(
            rows,
            targets,
            blended(objective, self.alarm, guide, self.point[rows], self.ball[rows], self.budget.blended_steps),
        )

    def _square(self, rows: Tensor) -> None:
        # Random search is too slow to press on to the floor, so here the threshold is the goal.
        plain = self._objective(self.exact, rows, self.target[rows])
        objective = replace(
            plain, loss=lambda *inputs: (reading := plain.loss(*inputs))._replace(success=reading.value > 1)
        )
        queries = self.budget.queries if self.needs_square else self.budget.queries // 10
        found = square(objective, self.ball[rows], self.generator, queries, self.point[rows], first_query=200)
        self._record(rows, self.target[rows], found)
