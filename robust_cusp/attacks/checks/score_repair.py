"""Giving a user's score the gradient that it has lost. Its values stay as they are."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from robust_cusp.attacks.adaptive.objectives import score_objective
from robust_cusp.attacks.checks.differences import wrong_gradients
from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.models.output import Output, Score
from robust_cusp.models.views.repairs.causes import Cause, in_words
from robust_cusp.models.views.repairs.replay import Mends, Replay, straight_through
from robust_cusp.models.views.repairs.tape import key_of, recorded
from robust_cusp.models.views.view import View
from robust_cusp.runtime.devices import unless_it_fails

_TESTED_IMAGES = 8
_WIDEST_DIFFERENCED = 2048
_STEP = 1e-3


def repaired_score(
    view: View, name: str, score: Score, images: Tensor, generator: torch.Generator
) -> tuple[Score, Check] | None:
    """The repair whose gradient agrees best with differences, if that is better than the score's own."""
    images, causes = images[:_TESTED_IMAGES], set[Cause]()
    with unless_it_fails(), torch.enable_grad():
        output = view(images.detach().requires_grad_())
        causes = _Replayed(score, Mends(ripples=True, thresholds=True)).traced(output, located=True)[1]
    if not causes:
        return None

    def faults(candidate: Score) -> tuple[int, int]:
        objective = score_objective(view, candidate)
        flat = ~objective.with_gradient(images)[1].flatten(1).any(dim=1)
        return int(wrong_gradients(objective, images, generator).sum()), int(flat.sum())

    best, fewest = None, faults(score)
    for candidate, cured in (
        (_Replayed(score, Mends()), causes),
        (partial(_differenced, score), {Cause("differenced", min(causes).place)}),
        (_Replayed(score, Mends(ripples=True, thresholds=True)), causes),
    ):
        with unless_it_fails():
            if (own := faults(candidate)) < fewest:
                seen = in_words(cured, f"The gradient of the score {name}")
                best, fewest = (candidate, Check("repaired-score", seen, cured=True, score=name)), own
    return best


def _live(output: Output) -> list[Tensor]:
    """Its tensors that have a gradient, the images first, and each once."""
    leaves = [leaf for leaf in tree_leaves([output.images, *vars(output).values()]) if isinstance(leaf, Tensor)]
    return list({key_of(leaf): leaf for leaf in leaves if leaf.requires_grad}.values())


@dataclass(frozen=True)
class _Replayed:
    score: Score
    mends: Mends

    def __call__(self, output: Output) -> Tensor:
        return self.traced(output)[0] if _live(output) and torch.is_grad_enabled() else self.score(output)

    def traced(self, output: Output, located: bool = False) -> tuple[Tensor, set[Cause]]:
        values, tape = recorded(partial(self.score, output.map_all(Tensor.detach)), inputs := _live(output), located)
        replay = Replay(tape, inputs, self.mends, smooth=False)
        shadow, lost = replay.final(values), replay.lost.get(key_of(values)[0])
        if shadow:
            return straight_through(values.detach(), shadow.tensor), set(shadow.causes) | ({lost} if lost else set())
        return values, {lost or Cause("opaque")}


def _differenced(score: Score, output: Output) -> Tensor:
    """By differences in the logits and other short vectors, which takes no pass through the model."""
    plain = output.map_all(Tensor.detach)

    def moved(vectors: Tensor, by: Tensor) -> Tensor:
        return score(plain.map_all(lambda one: one + by if key_of(one) == key_of(vectors) else one))

    values = score(plain)
    for vectors in _live(output) if torch.is_grad_enabled() else ():
        if vectors.ndim == 2 and len(vectors) == len(values) and vectors.shape[1] <= _WIDEST_DIFFERENCED:
            step = _STEP * vectors.detach().std(dim=1, keepdim=True).clamp_min(1e-6)
            moves = (step * axis for axis in torch.eye(vectors.shape[1], device=vectors.device))
            rises = torch.stack([moved(vectors, move) - moved(vectors, -move) for move in moves], dim=1)
            values = straight_through(values, (vectors * (rises / (2 * step)).nan_to_num(0, 0, 0)).sum(dim=1))
    return values
