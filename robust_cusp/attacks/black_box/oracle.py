"""Asking a black box how close images are to being wrong, within an allowance."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robust_cusp.attacks.goals import is_reached
from robust_cusp.attacks.objectives import Reading, leads
from robust_cusp.models.answers import NO_ANSWER
from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.runtime.progress import Advance, unwatched

_FAR = 1e30


class Oracle:
    def __init__(self, model: Model, allowance: int, held_back: int = 0, advance: Advance = unwatched) -> None:
        """`held_back` is what it must leave on the model's meter. `advance` receives shares of the allowance."""
        self.model, self.allowance, self.held_back, self.advance = model, allowance, held_back, advance
        self.used = 0

    @property
    def left(self) -> int:
        metered = self.model.meter.left - self.held_back if self.model.meter else self.allowance
        return max(0, min(self.allowance - self.used, metered))

    @torch.no_grad()
    def leads(self, images: Tensor, labels: Tensor) -> Tensor:
        """How far the best wrong class is ahead: above 0 exactly where the answer is wrong."""
        batches = self.model.in_batches(
            images, lambda rows: self.model.reading(images[rows], partial(_best_leads, labels[rows]))
        )
        self.count(len(images))
        return torch.cat(batches)

    def count(self, queries: int) -> None:
        self.used += queries
        self.advance(queries / self.allowance)


def _best_leads(labels: Tensor, output: Output, rows: Tensor | slice) -> Tensor:
    lead = leads(output.logits, labels[rows]).amax(dim=1).clamp(-_FAR, _FAR)
    # Rounded scores tie.
    wrong = is_reached(output.prediction.where(output.has_answer, NO_ANSWER), labels[rows])
    return lead.clamp_min(1 / _FAR).where(wrong, lead.clamp_max(0))


@dataclass(frozen=True)
class Questions:
    """The margin as an objective for Square."""

    oracle: Oracle
    labels: Tensor

    def __getitem__(self, rows: Tensor) -> "Questions":
        return replace(self, labels=self.labels[rows])

    def __call__(self, images: Tensor) -> Reading:
        return Reading(lead := self.oracle.leads(images, self.labels), lead > 0)
