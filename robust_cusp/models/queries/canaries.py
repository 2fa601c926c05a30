"""Images with known answers, asked again to see whether a service still answers as it did."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from robust_cusp.models.answers import NO_ANSWER
from robust_cusp.models.logits import typical_spread
from robust_cusp.models.output import Output

ROUTINE = 2
"""So many are asked as a rule. No filler can match two different answers."""
_SCORE_DRIFT = 0.25
"""As a share of the logits' spread: more than rounding to int8 explains."""
_MOST_AGAIN = 0.75
"""Rounding may change the odd answer next to the boundary."""
Health = Literal["steady", "unsteady", "stopped"]


def answers_in(logits: Tensor) -> Tensor:
    output = Output(logits)
    return output.prediction.where(output.has_answer, NO_ANSWER)


@dataclass(frozen=True)
class Canaries:
    images: Tensor
    logits: Tensor
    ask: Callable[[Tensor], Tensor]
    """From images to fresh logits, never to stored ones."""
    is_random: bool = False

    @classmethod
    def of(cls, images: Tensor, logits: Tensor, ask: Callable[[Tensor], Tensor], is_random: bool) -> "Canaries":
        """With two that get different answers first, if there are such."""
        answers = answers_in(logits)
        order = (answers == NO_ANSWER).int().argsort(stable=True)
        is_like_first = answers[order[1:]] == answers[order[0]]
        order = torch.cat([order[:1], order[1:][is_like_first.int().argsort(stable=True)]])
        return cls(images[order], logits[order], ask, is_random)

    @property
    def are_varied(self) -> bool:
        return len(answers_in(self.logits).unique()) > 1

    def changed(self, now: Tensor) -> Tensor:
        """For the first of the images, from their fresh logits."""
        before = self.logits[: len(now)]
        drift = (now - before).nan_to_num(0, 0, 0).abs().amax(dim=1)
        return (answers_in(now) != answers_in(before)) | (drift > _SCORE_DRIFT * typical_spread(self.logits))

    def vouch_for(self, images: Tensor, logits: Tensor) -> bool:
        """Whether these images get the same answers again, in a call that ends with a canary which gets another."""
        known, before = answers_in(self.logits), answers_in(logits)
        witness = int(((known != before[0]) & (known != NO_ANSWER)).int().argmax())
        now = answers_in(self.ask(torch.cat([images, self.images[witness : witness + 1]])))
        if self.is_random:
            return bool(now[-1] != NO_ANSWER)
        return bool(now[-1] == known[witness] and (now[:-1] == before).float().mean() > _MOST_AGAIN)

    def health(self, most: int) -> Health:
        """It takes `ROUTINE` queries, and up to `most` more if one of those answers has changed."""
        first = self.ask(self.images[:ROUTINE])
        if not self.changed(first).any():
            return "steady"
        if (answers_in(first) == NO_ANSWER).all() or most < len(self.images):
            return "stopped"
        now = self.ask(self.images)
        is_filler = self.are_varied and len(answers_in(now).unique()) == 1
        is_another_model = not self.is_random and self.changed(now).float().mean() > 0.5
        return "stopped" if is_filler or is_another_model else "unsteady"
