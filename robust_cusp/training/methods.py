"""Each method's loss at a given point of training."""

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.output import Output
from robust_cusp.training.losses import PATTERN_WEIGHT, cusp_loss, dirichlet_loss, pattern_loss

DIRICHLET_WARM_UP = 0.6
DIRICHLET_REGULARISER = 0.005


def regulariser_at(recipe: Recipe, progress: float) -> float | None:
    """The Dirichlet loss's, as `progress` runs from 0 to 1. None while cross-entropy stands in for that loss, which,
    started cold, stops predicting some classes for good."""
    if recipe.method != "dirichlet" or progress < DIRICHLET_WARM_UP:
        return None
    return DIRICHLET_REGULARISER * (progress - DIRICHLET_WARM_UP) / (1 - DIRICHLET_WARM_UP)


def method_loss(recipe: Recipe, output: Output, labels: Tensor, regulariser: Tensor | float | None) -> Tensor:
    if recipe.method == "cusp":
        return cusp_loss(output, labels)
    cross_entropy = functional.cross_entropy(output.ranking, labels)
    if regulariser is None:
        return cross_entropy
    return dirichlet_loss(output.logits, labels, regulariser) + recipe.dirichlet_anchor * cross_entropy


def dissolved_loss(output: Output, labels: Tensor, kept: Tensor) -> Tensor:
    """Toward uniform probabilities and a grey surrogate, but for the share `kept` of each image's true target.

    After Stutz, Hein and Schiele, "Confidence-Calibrated Adversarial Training".
    """
    classes = output.logits.shape[1]
    target = kept[:, None] * functional.one_hot(labels, classes) + (1 - kept[:, None]) / classes
    loss = functional.cross_entropy(output.logits, target)
    if output.surrogate is None or output.patterns is None:
        return loss
    faded = torch.lerp(torch.full_like(output.surrogate, 0.5), output.patterns[labels], kept[:, None, None, None])
    return loss + PATTERN_WEIGHT * pattern_loss(output.surrogate, faded)
