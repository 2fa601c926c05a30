"""The judge: whatever an attack returns is checked again, and decided by the unmodified float32 model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robust_cusp.attacks.balls import Ball, per_image
from robust_cusp.models.classifier import Classifier
from robust_cusp.models.output import Output, Score


@dataclass
class Judgement:
    images: Tensor
    prediction: Tensor
    wrong: Tensor
    scores: dict[str, Tensor]

    def __getitem__(self, rows: Tensor) -> "Judgement":
        scores = {name: values[rows] for name, values in self.scores.items()}
        return Judgement(self.images[rows], self.prediction[rows], self.wrong[rows], scores)

    def __setitem__(self, rows: Tensor, other: "Judgement") -> None:
        self.images[rows], self.prediction[rows], self.wrong[rows] = other.images, other.prediction, other.wrong
        for name, values in self.scores.items():
            values[rows] = other.scores[name]

    def copy(self) -> "Judgement":
        return self[torch.arange(len(self.images), device=self.images.device)]


@dataclass(frozen=True)
class Judge:
    classifier: Classifier
    scores: Mapping[str, Score] = field(default_factory=dict)

    def __call__(self, images: Tensor, ball: Ball, labels: Tensor) -> Judgement:
        """A point outside the ball is brought back into it. A NaN, in the image or in the output, is no attack."""
        images, tally = images.detach().float(), self.classifier.tally
        outside = ~ball.contains(images)
        if outside.any():
            tally.rejected += int(outside.sum())
            finite = per_image(images.isfinite().flatten(1).all(dim=1))
            images = torch.where(per_image(outside), ball.project(images.where(finite, ball.centre)), images)
        judgement, finite = self.read(images, labels)
        if not finite.all():
            tally.non_finite_outputs += (~finite).sum()
            judgement = judgement.copy()
            judgement[~finite] = self.read(ball.centre[~finite], labels[~finite])[0]
        return judgement

    def read(self, images: Tensor, labels: Tensor) -> tuple[Judgement, Tensor]:
        """The judgement on images as they are, and whether each output was finite."""

        def columns(output: Output) -> list[Tensor]:
            # A NaN score exceeds no threshold, so it counts as the least suspicious of all.
            scores = (score(output).float().nan_to_num(nan=torch.finfo().min) for score in self.scores.values())
            usable = ~output.logits.isnan().any(dim=1) & output.logits.amax(dim=1).isfinite()
            return [output.prediction, usable, *scores]

        batches = self.classifier.judged(images, columns)
        prediction, finite, *scores = (torch.cat(column) for column in zip(*batches, strict=True))
        return Judgement(images, prediction, prediction != labels, dict(zip(self.scores, scores, strict=True))), finite
