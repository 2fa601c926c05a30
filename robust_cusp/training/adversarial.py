"""The attack inside adversarial training, and TRADES' loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.attacks.gradient.pgd import ascend
from robust_cusp.attacks.objectives import leads
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.output import Output
from robust_cusp.scores.direct import max_softmax
from robust_cusp.threats.registry import THREATS

_RAMP = 0.25
_LOWEST_LOG = -1e4


@dataclass(frozen=True)
class Adversary:
    steps: int = 5
    trades_weight: float = 0.0
    """0 for Madry et al.'s training on the attacked images alone."""

    def perturb(
        self,
        logits_of: Callable[[Tensor], Tensor],
        images: Tensor,
        labels: Tensor,
        recipe: Recipe,
        progress: float,
        generator: torch.Generator,
    ) -> tuple[Tensor, Tensor]:
        """PGD on the live network, and the share of epsilon that it used. Epsilon grows over the first quarter of
        training, which would otherwise not get going. For dissolving, it seeks confidence in a wrong class, as the
        attacker of a detector would."""
        threat, eps = THREATS[recipe.norm], recipe.adversarial_eps * min(1.0, progress / _RAMP)
        region = threat.around(images, math.ceil(eps) if threat.is_whole else eps)
        with torch.no_grad():
            clean = logits_of(images) if self.trades_weight else None

        def gradient(attacked: Tensor) -> Tensor:
            logits = logits_of(attacked.requires_grad_())
            if clean is not None:
                value = divergence(clean, logits)
            elif recipe.dissolve:
                value = -max_softmax(Output(logits, assumed=leads(logits, labels).argmax(dim=1)))
            else:
                value = leads(logits, labels).logsumexp(dim=1)
            return torch.autograd.grad(value.sum(), attacked)[0]

        attacked = ascend(gradient, region.start(generator), region, self.steps)
        return attacked, region.distance(attacked) / region.eps

    def trades_loss(self, clean: Tensor, attacked: Tensor, labels: Tensor) -> Tensor:
        """Zhang et al., "Theoretically Principled Trade-off between Robustness and Accuracy"."""
        return functional.cross_entropy(clean, labels) + self.trades_weight * divergence(clean, attacked).mean()


def divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """Kullback and Leibler's, for each row of logits. The floor keeps a class that is masked out from giving NaN."""
    before, after = (logits.log_softmax(dim=1).clamp_min(_LOWEST_LOG) for logits in (clean, attacked))
    return (before.exp() * (before - after)).sum(dim=1)
