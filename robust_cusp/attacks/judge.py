"""The judge: whatever an attack returns is checked again, and decided by the unmodified float32 model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robust_cusp.attacks.goals import is_reached
from robust_cusp.models.answers import NO_ANSWER
from robust_cusp.models.model import Model
from robust_cusp.models.output import Output, Score
from robust_cusp.threats.region import Region, per_image


@dataclass
class Judgement:
    images: Tensor
    prediction: Tensor
    wrong: Tensor
    """The attack has succeeded: with a target, only by that class."""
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
    model: Model
    scores: Mapping[str, Score] = field(default_factory=dict)

    def __call__(self, images: Tensor, region: Region, labels: Tensor) -> Judgement:
        judgement = self.read(self.brought_inside(images, region), labels)
        self.model.tally.non_finite_outputs += (judgement.prediction == NO_ANSWER).sum()
        return judgement

    def brought_inside(self, images: Tensor, region: Region) -> Tensor:
        """A point outside the region is projected into it. An image with a NaN in it is no attack.

        A user's threat may project wrongly. Its attacks have then searched the wrong place, so that is counted.
        """
        images, tally = images.detach().float(), self.model.tally
        if not (outside := ~_allowed(images, region)).any():
            return images
        finite = images.isfinite().flatten(1).all(dim=1)
        tally.non_finite_images += int((~finite).sum())
        projected = region.project(images.where(per_image(finite), region.centre))
        if (outside & ~region.contains(projected)).any():  # the rounding of very many values can add up
            projected = projected.where(per_image(region.contains(projected)), projected.nextafter(region.centre))
        if (faulty := outside & ~_allowed(projected, region)).any():
            tally.faulty_projections += int(faulty.sum())
            projected = region.within_mask(projected)
            projected = projected.where(per_image(region.contains(projected)), region.centre)
        return torch.where(per_image(outside), projected, images)

    def read(self, images: Tensor, labels: Tensor) -> Judgement:
        """Images as they are. One for which the model has no answer is not right."""

        def columns(output: Output) -> list[Tensor]:
            # A NaN score exceeds no threshold, so it counts as the least suspicious of all.
            scores = (score(output).float().nan_to_num(nan=torch.finfo().min) for score in self.scores.values())
            return [output.prediction.where(output.has_answer, NO_ANSWER), *scores]

        batches = self.model.judged(images, columns)
        prediction, *scores = (torch.cat(column) for column in zip(*batches, strict=True))
        return Judgement(
            images, prediction, is_reached(prediction, labels), dict(zip(self.scores, scores, strict=True))
        )


def _allowed(images: Tensor, region: Region) -> Tensor:
    """Also where a threat has a `contains` of its own that forgets the mask."""
    if region.mask is None:
        return region.contains(images)
    return region.contains(images) & (region.within_mask(images) == images).flatten(1).all(dim=1)
