"""The attack inside adversarial training."""

import torch
from torch import Tensor

from robust_cusp.attacks.balls import make_ball, per_image
from robust_cusp.attacks.gradient import PGD_REACH
from robust_cusp.attacks.objectives import leads
from robust_cusp.hardware import mixed_precision
from robust_cusp.models.network import Network
from robust_cusp.models.output import Output
from robust_cusp.scores.direct import max_softmax
from robust_cusp.training.recipe import Recipe

STEPS = 5
_RAMP = 0.25


def perturb(
    network: Network, images: Tensor, labels: Tensor, recipe: Recipe, progress: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """PGD on the live network (Madry et al.). Epsilon grows over the first quarter of training, which would otherwise
    not get going. For dissolving, it seeks confidence in a wrong class, as the attacker of a detector would."""
    ball = make_ball(recipe.norm, images, recipe.adversarial_eps * min(1.0, progress / _RAMP))
    attacked = ball.start(generator)
    for _ in range(STEPS):
        attacked.requires_grad_()
        with mixed_precision(images.device):
            output = network(attacked)
        evidence = output.ranking
        ahead = leads(evidence, labels)
        value = (
            -max_softmax(Output(evidence, assumed=ahead.argmax(dim=1))) if recipe.dissolve else ahead.logsumexp(dim=1)
        )
        (gradient,) = torch.autograd.grad(value.sum(), attacked)
        attacked = ball.project(attacked.detach() + per_image(ball.eps * PGD_REACH / STEPS) * ball.direction(gradient))
    return attacked, ball.distance(attacked) / ball.eps
