"""Attacks on differentiable relatives of a black box, which cost no queries."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from robust_cusp.attacks.gradient.annealed import annealed
from robust_cusp.attacks.gradient.linear import linear_optima
from robust_cusp.attacks.objectives import cross_entropy, leads, margin, top_rivals
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region

_STEPS, _RIVALS, _SOFTNESS_FALL = 20, 9, 20
_DEEP_MARGIN = 2.0
"""In logit spreads. An image that only just crosses one model's boundary seldom crosses another's."""
Attempt = tuple[int | None, float, int]
"""The rank of the class aimed at, the softness of the ReLUs, and which surrogate."""


def attempts(surrogates: Sequence[View]) -> list[Attempt]:
    aims = [(None, 0.5), (0, 0.3), (1, 0.3), (2, 0.3), (0, 0.0), (3, 0.3), (1, 0.6), (0, 1.0), (4, 0.3), (0, 0.1)]
    return [(*aim, number) for aim, number in product(aims, range(len(surrogates)))]


def transferred(
    surrogates: Sequence[View], attempt: Attempt, region: Region, labels: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The attacked images, and their lead on the surrogate."""
    rank, softness, number = attempt
    view = replace(surrogates[number].scale_free(), noise=_DEEP_MARGIN)
    if rank is None:
        objective = cross_entropy(view, labels)
    else:
        rivals = top_rivals(leads(view.logits(region.centre), labels), _RIVALS)
        ranks = top_rivals(linear_optima(view, region, labels, rivals)[1], rank + 1)
        objective = margin(view, labels, rivals.gather(1, ranks)[:, -1])
    images = annealed(
        objective, region.start(generator), region, _STEPS, softness=(softness, softness / _SOFTNESS_FALL)
    ).images
    return images, leads(view.logits(images), labels).amax(dim=1)
