"""The attack inside adversarial training."""

import torch
from torch import Tensor

from robust_cusp.attacks.gradient.pgd import ascend
from robust_cusp.attacks.objectives import leads
from robust_cusp.models.networks.network import Network
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.output import Output
from robust_cusp.runtime.devices import mixed_precision
from robust_cusp.scores.direct import max_softmax
from robust_cusp.threats.registry import THREATS

STEPS = 5
_RAMP = 0.25


def perturb(
    network: Network, images: Tensor, labels: Tensor, recipe: Recipe, progress: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """PGD on the live network (Madry et al.). Epsilon grows over the first quarter of training, which would otherwise
    not get going. For dissolving, it seeks confidence in a wrong class, as the attacker of a detector would."""
    region = THREATS[recipe.norm].around(images, recipe.adversarial_eps * min(1.0, progress / _RAMP))

    def gradient(attacked: Tensor) -> Tensor:
        with mixed_precision(images.device):
            logits = network(attacked.requires_grad_()).ranking
        ahead = leads(logits, labels)
        value = -max_softmax(Output(logits, assumed=ahead.argmax(dim=1))) if recipe.dissolve else ahead.logsumexp(dim=1)
        return torch.autograd.grad(value.sum(), attacked)[0]

    attacked = ascend(gradient, region.start(generator), region, STEPS)
    return attacked, region.distance(attacked) / region.eps
