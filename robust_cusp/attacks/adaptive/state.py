"""Where each image stands in the adaptive attack."""

from collections import Counter

import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.detector import Detector
from robust_cusp.attacks.adaptive.objectives import selective
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.goals import is_aimed
from robust_cusp.attacks.judge import Judge, Judgement
from robust_cusp.attacks.objectives import Objective
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region, per_image


class Evasion:
    """Each image keeps the lowest-scoring wrong version found in any region so far."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        judge: Judge,
        detector: Detector,
        clean: Judgement,
        labels: Tensor,
        generator: torch.Generator,
        gated: bool = False,
    ) -> None:
        self.exact, self.fast = diagnosis.exact.scale_free(), diagnosis.fast.scale_free()
        self.doubted, self.gated = diagnosis.doubted, gated
        self.judge, self.detector, self.labels, self.generator = judge, detector, labels, generator
        self.best, self.clean_wrong = clean.copy(), clean.wrong
        self.everyone = torch.arange(len(labels), device=labels.device)
        self.suspects = self.everyone[:0]
        """The images on which the model's gradient is in doubt, where it is not on all."""
        self.counts: Counter[str] = Counter()
        """Over all epsilons: the flagged images that were audited, and those that failed each self-check."""

    def enter(self, region: Region, seeds: list[Judgement], wanted: Tensor) -> None:
        """`seeds` are other attacks' results in this region, PGD's first."""
        for seed in seeds:
            self.keep_lower_scoring(self.everyone, seed)
        self.region, self.wanted = region, wanted
        self.point = self.best.images.where(per_image(self.best.wrong), seeds[0].images)
        self.value = torch.full_like(region.eps, -torch.inf)
        self.target = self.labels[:, 1].clone() if is_aimed(self.labels) else self.best.prediction.clamp_min(0)
        self.at_first = self.unflagged, self.under_the_floor
        """Which images were unflagged, and which under the floor, before any stage."""
        self.seemed_to_hold = False
        self.misled = self.everyone[:0]
        """The flagged images at which the score's gradient is of no use."""

    @property
    def unflagged(self) -> Tensor:
        return self._below(self.detector.threshold)

    @property
    def under_the_floor(self) -> Tensor:
        return self._below(self.detector.floor)

    def _below(self, limit: Tensor) -> Tensor:
        return self.best.wrong & (self.best.scores[self.detector.name] <= limit)

    def flagged(self) -> Tensor:
        """The rows that are wrong, but raise the alarm."""
        return self.everyone[self.best.wrong & ~self.unflagged & self.wanted]

    def gaps(self) -> Tensor:
        """The margin left on images that are still right; for flagged ones, how far the score is from the threshold."""
        return (1 - self.value).clamp_min(1e-6).where(~self.unflagged & self.wanted, 0)

    def objective(self, view: View, rows: Tensor, targets: Tensor) -> Objective:
        return selective(view, self.detector[rows], self.labels[rows], targets)

    def record(self, rows: Tensor, targets: Tensor, found: Found) -> None:
        better = found.value > self.value[rows]
        self.point[rows[better]], self.value[rows[better]] = found.images[better], found.value[better]
        self.target[rows[better]] = targets[better]
        self.offer(rows[found.value > 0], found.images[found.value > 0])

    def offer(self, rows: Tensor, images: Tensor) -> None:
        if len(rows):
            self.keep_lower_scoring(rows, self.judge(images, self.region[rows], self.labels[rows]))

    def keep_lower_scoring(self, rows: Tensor, judgement: Judgement) -> None:
        name = self.detector.name
        better = judgement.wrong & (~self.best.wrong[rows] | (judgement.scores[name] < self.best.scores[name][rows]))
        self.best[rows[better]] = judgement[better]
