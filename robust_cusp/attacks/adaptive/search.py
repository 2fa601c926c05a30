"""The attack that knows about the detector: it looks for images that are wrong and under the alarm threshold."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.objectives import Detector, blended, imitating, likeness, selective
from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.budget import Budget
from robust_cusp.attacks.checks.audit import audit_score, leaping
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.gradient.annealed import annealed
from robust_cusp.attacks.gradient.linear import estimated_gradients
from robust_cusp.attacks.judge import Judge, Judgement
from robust_cusp.attacks.objectives import Objective, leads, top_rivals
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region


@dataclass(frozen=True)
class Effort:
    steps: int
    rivals: int
    retried_rivals: int
    blended_steps: int
    queries: int
    probes: int
    creeps: int
    """The most rounds of `_creep`."""
    idle_creeps: int
    """It stops after this many in a row that got almost no image past the alarm."""


_EFFORTS = {
    "quick": Effort(
        steps=10, rivals=3, retried_rivals=1, blended_steps=15, queries=500, probes=4, creeps=3, idle_creeps=1
    ),
    "standard": Effort(
        steps=15, rivals=9, retried_rivals=2, blended_steps=30, queries=2000, probes=8, creeps=12, idle_creeps=2
    ),
    "thorough": Effort(
        steps=50, rivals=20, retried_rivals=5, blended_steps=100, queries=5000, probes=32, creeps=24, idle_creeps=4
    ),
}
_SCREEN_STEPS = 3
_FIRST_STEP = 0.7
_PACKED_VALUES = 4_000_000
_NEARLY = 0.05
_SAFETY = 2.0
_SEEMS_TO_HOLD, _CONFIRMING_QUERIES = 0.75, 500
_SOFTNESS = 0.4
# First step, softness and the rank of the rival, for each round of creeping in turn.
_CREEPS = ((0.1, 0.0, 0), (0.3, _SOFTNESS, 0), (0.2, 0.0, 1), (0.3, 0.0, 0), (0.1, _SOFTNESS, 0), (0.2, 0.0, 2))
_CREEP_JITTER, _CREEP_POLISH, _WORTHWHILE_GAIN = 0.1, 0.1, 0.03


class Adaptive:
    """Call `attack` with growing balls: each image keeps the quietest wrong version found at any of them."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        judge: Judge,
        detector: Detector,
        clean: Judgement,
        labels: Tensor,
        effort: str,
        generator: torch.Generator,
        gated: bool,
    ) -> None:
        self.exact, self.fast = diagnosis.exact.scale_free(), diagnosis.fast.scale_free()
        self.doubted, self.gated = diagnosis.doubted, gated
        self.counts: Counter[str] = Counter()
        """Over all epsilons: the flagged images that were audited, and those that failed each self-check."""
        self.judge, self.detector, self.labels, self.generator = judge, detector, labels, generator
        self.effort = _EFFORTS[effort]
        self.best, self.clean_wrong = clean.copy(), clean.wrong
        self.everyone = torch.arange(len(labels), device=labels.device)

    def attack(self, region: Region, seeds: list[Judgement]) -> Judgement:
        """`seeds` are other attacks' results in this ball, PGD's first. The result is never weaker than any of them."""
        for seed in seeds:
            self.keep_lower_scoring(self.everyone, seed)
        if not (region.eps > 0).any():
            return self.best
        self.region = region
        self.point = self.best.images.where(self.best.wrong.view(-1, 1, 1, 1), seeds[0].images)
        self.value = torch.full_like(region.eps, -torch.inf)
        self.target = self.labels.clone()

        # Images that are unflagged already only need their score pressed down, which takes fewer steps.
        unflagged, done = self.unflagged, self._below(self.detector.floor)
        for group, steps in ((~unflagged, self.effort.steps), (unflagged & ~done, self.effort.steps // 3)):
            if len(rows := self.everyone[group]):
                targets = leads(self.fast.logits(self.point[rows]), self.labels[rows]).argmax(dim=1)
                objective = self._objective(self.fast, rows, targets)
                self._record(rows, targets, annealed(objective, self.point[rows], region[rows], steps, _FIRST_STEP))
        self._budgeted(self._try_rivals)
        self._budgeted(self._blend)
        if len(rows := self.everyone[(self._gaps() > 0) & (self._gaps() < _NEARLY)]):
            self._blend(rows, patience=3)
        self._imitate()
        self._creep()
        self._try_rounding()
        if self.gated or len(self._flagged()) > _SEEMS_TO_HOLD * self.best.wrong.sum():
            self._confirm()
        if len(misled := self._audit()):
            self._blend(misled, patience=3, estimate=self._estimated_score_gradient(misled))
        if self.doubted:
            self._budgeted(self._square)
        elif len(misled := misled[self._gaps()[misled] > 0]):
            self._square(misled)
        return self.best

    @property
    def unflagged(self) -> Tensor:
        return self._below(self.detector.threshold)

    def _confirm(self) -> None:
        """Before a detector gets credit, the images that it still flags meet the thorough search."""
        usual, self.effort = self.effort, _EFFORTS["thorough"]
        if usual is not self.effort:
            self._on_flagged(self._try_rivals)
            self._on_flagged(self._blend)
        self.effort = usual
        if self.gated or len(self._flagged()) >= usual.probes:  # a quiet region that no gradient leads to
            self._on_flagged(lambda rows: self._square(rows, _CONFIRMING_QUERIES))

    def _on_flagged(self, run: Callable[[Tensor], None]) -> None:
        """The closest to the threshold first, and more of them while that gets any past it."""
        waiting = self._flagged()
        waiting, count = waiting[self._gaps()[waiting].argsort(stable=True)], self.effort.probes
        while len(rows := waiting[:count]):
            run(rows)
            if (self._gaps()[rows] > 0).all():
                return
            waiting, count = waiting[count:], 2 * count

    def _below(self, limit: Tensor) -> Tensor:
        return self.best.wrong & (self.best.scores[self.detector.name] <= limit)

    def _flagged(self) -> Tensor:
        return self.everyone[self.best.wrong & ~self.unflagged]

    def _imitate(self) -> None:
        """Each flagged image copies the nearest quiet clean image of another class, then lowers its score again."""
        if not len(rows := self._flagged()):
            return
        decoys, classes = self.detector.decoys()
        usable = classes != self.labels[rows, None]
        if not (served := usable.any(dim=1)).any():
            return
        rows = rows[served]
        detector, region = self.detector[rows], self.region[rows]
        nearest = (
            torch.cdist(region.centre.flatten(1), decoys.flatten(1)).where(usable[served], torch.inf).argmin(dim=1)
        )
        decoys, targets = decoys[nearest], classes[nearest]
        wanted = torch.cat(self.exact.model.judged(decoys, likeness))
        objective = imitating(self.exact, detector, self.labels[rows], targets, wanted)
        found = annealed(objective, region.project(decoys), region, self.effort.steps, _FIRST_STEP)
        self._record(rows, targets, found)
        if (left := self._gaps()[rows] > 0).any():
            self._blend_from(found.images[left], rows[left], targets[left], self.effort.blended_steps)

    def _creep(self) -> None:
        """Small steps from the clean image, again and again while that pays. A model that was taught to doubt attacked
        images knows them by their large, even noise, and a search that has made such noise does not get out of it."""
        idle, steps = 0, self.effort.blended_steps
        for number, (first_step, softness, rank) in enumerate(islice(cycle(_CREEPS), self.effort.creeps)):
            if idle == self.effort.idle_creeps or not len(rows := self._flagged()):
                return
            region = self.region[rows]
            targets = top_rivals(leads(self.fast.logits(region.centre), self.labels[rows]), rank + 1)[:, -1]
            objective = self._objective(self.fast, rows, targets)
            start = torch.lerp(region.centre, region.start(self.generator), _CREEP_JITTER * (number >= len(_CREEPS)))
            found = annealed(objective, start, region, steps, first_step, softness)
            self._record(rows, targets, annealed(objective, found.images, region, steps // 2, _CREEP_POLISH))
            idle = 0 if len(self._flagged()) < (1 - _WORTHWHILE_GAIN) * len(rows) else idle + 1

    def _try_rounding(self) -> None:
        """Clean images are 8-bit and attacked ones are not, which a detector may have picked up on."""
        if len(rows := self._flagged()):
            rounded = self.region[rows].snap(self.best.images[rows])
            if (inside := self.region[rows].contains(rounded)).any():
                rows = rows[inside]
                self.keep_lower_scoring(rows, self.judge(rounded[inside], self.region[rows], self.labels[rows]))

    def _audit(self) -> Tensor:
        """The flagged images at which the score's gradient is of no use: they say little about the detector."""
        if not len(rows := self._flagged()):
            return rows
        failures = audit_score(
            self.exact, self.detector.score, self.region[rows], self.best.images[rows], self.generator
        )
        # A leap that let other images slip by luck might have let these slip too.
        if len(slipped := self.everyone[self.unflagged & ~self.clean_wrong][: self.effort.probes]):
            leaps = leaping(
                self.exact, self.detector.score, self.region[slipped], self.best.images[slipped], self.generator
            )
            failures["wrong-score-gradient"] |= (leaps.sum() > len(slipped) / 2) & ~failures["score-without-gradient"]
        self.counts.update({"audited": len(rows)} | {check: int(failed.sum()) for check, failed in failures.items()})
        return rows[torch.stack(list(failures.values())).any(dim=0)]

    def keep_lower_scoring(self, rows: Tensor, judgement: Judgement) -> None:
        name = self.detector.name
        better = judgement.wrong & (~self.best.wrong[rows] | (judgement.scores[name] < self.best.scores[name][rows]))
        self.best[rows[better]] = judgement[better]

    def _gaps(self) -> Tensor:
        """The margin left on images that are still right; for flagged ones, how far the score is from the threshold."""
        return (1 - self.value).clamp_min(1e-6).where(~self.unflagged, 0)

    def _budgeted(self, run: Callable[[Tensor], None]) -> None:
        """Every flagged image is tried. Those that nothing has broken are tried while there is hope for them."""
        budget, waiting = Budget(self.effort.probes, _SAFETY), self.everyone[self._gaps() > 0]
        while len(waiting):
            gaps, unbroken = self._gaps()[waiting], ~self.best.wrong[waiting]
            admitted = ~unbroken
            admitted[unbroken] = budget.admit(gaps[unbroken])
            if not admitted.any():
                break
            run(waiting[admitted])
            if (probed := admitted & unbroken).any():
                budget.record(gaps[probed], self._gaps()[waiting[probed]])
            waiting = waiting[~admitted]

    def _objective(self, view: View, rows: Tensor, targets: Tensor) -> Objective:
        return selective(view, self.detector[rows], self.labels[rows], targets)

    def _record(self, rows: Tensor, targets: Tensor, found: Found) -> None:
        better = found.value > self.value[rows]
        self.point[rows[better]], self.value[rows[better]] = found.images[better], found.value[better]
        self.target[rows[better]] = targets[better]
        if (wrong := found.value > 0).any():
            rows = rows[wrong]
            self.keep_lower_scoring(rows, self.judge(found.images[wrong], self.region[rows], self.labels[rows]))

    def _try_rivals(self, waiting: Tensor) -> None:
        """A few steps toward each likely class, then a full run toward those that came furthest."""
        for rows in waiting.split(max(1, _PACKED_VALUES // (self.effort.rivals * self.point[0].numel()))):
            ahead = leads(self.fast.logits(self.region.centre[rows]), self.labels[rows])
            rivals = top_rivals(ahead, self.effort.rivals)
            reached = self._toward_each(rows, rivals, _SCREEN_STEPS, retry=False)
            promising = rivals.gather(1, reached.topk(min(self.effort.retried_rivals, rivals.shape[1]), dim=1).indices)
            self._toward_each(rows, promising, self.effort.steps, retry=True)

    def _toward_each(self, rows: Tensor, rivals: Tensor, steps: int, retry: bool) -> Tensor:
        """All pairs of image and rival in one batch. Returns the value reached for each."""
        pairs = rows.repeat_interleave(rivals.shape[1])
        objective, region = self._objective(self.fast, pairs, rivals.flatten()), self.region[pairs]
        start, softness = (region.start(self.generator), _SOFTNESS) if retry else (region.centre, 0.0)
        found = annealed(objective, start, region, steps, first_step=1.0, softness=softness)
        reached = found.value.view_as(rivals)
        best = reached.argmax(dim=1) + torch.arange(len(rows), device=rows.device) * rivals.shape[1]
        self._record(rows, rivals.flatten()[best], found[best])
        return reached

    def _blend(self, rows: Tensor, patience: int = 1, estimate: Tensor | None = None) -> None:
        self._blend_from(self.point[rows], rows, self.target[rows], patience * self.effort.blended_steps, estimate)

    def _blend_from(
        self, start: Tensor, rows: Tensor, targets: Tensor, steps: int, estimate: Tensor | None = None
    ) -> None:
        objective = self._objective(self.exact, rows, targets)
        self._record(rows, targets, blended(objective, self.detector, start, self.region[rows], steps, estimate))

    def _estimated_score_gradient(self, rows: Tensor) -> Tensor:
        def read(images: Tensor) -> Tensor:
            return torch.cat(self.exact.model.judged(images, self.detector.score))[:, None]

        return torch.cat(list(estimated_gradients(read, self.region[rows], self.point[rows], self.effort.queries // 2)))

    def _square(self, rows: Tensor, queries: int | None = None) -> None:
        # Random search is too slow to press on to the floor, so here the threshold is the goal.
        plain = self._objective(self.exact, rows, self.target[rows])
        objective = replace(
            plain, loss=lambda *inputs: (reading := plain.loss(*inputs))._replace(success=reading.value > 1)
        )
        region, start = self.region[rows], self.point[rows]
        found = square(objective, region, self.generator, queries or self.effort.queries, start, first_query=200)
        self._record(rows, self.target[rows], found)
