"""Training the TCP confidence network, after the classifier and without touching it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robust_cusp.fitting import fit_small
from robust_cusp.hardware import mixed_precision
from robust_cusp.models.heads import ConfidenceNetwork
from robust_cusp.models.network import Network
from robust_cusp.storage import derived_seed
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.losses import confidence_loss
from robust_cusp.training.recipe import Recipe

_ENOUGH_ERRORS = 2000
_MOST_PASSES = 3


@dataclass(frozen=True)
class Examples:
    features: Tensor
    logits: Tensor
    labels: Tensor

    @property
    def errors(self) -> int:
        return int((self.logits.argmax(dim=1) != self.labels).sum())


def augmented_examples(network: Network, data: ResidentData, recipe: Recipe) -> Examples:
    """A classifier makes few errors on the images it learnt, so they are shifted further until it makes enough."""
    device, parts, errors = data.images.device, [], 0
    for extra in range(_MOST_PASSES):
        for images, labels in data.epoch(
            256, recipe.shift + extra, recipe.flip, derived_seed("confidence", recipe.seed, extra)
        ):
            with torch.no_grad(), mixed_precision(device):
                output = network(images)
            parts.append((output.features, output.logits, labels))
            errors += (output.prediction != labels).sum()
        if errors >= _ENOUGH_ERRORS:
            break
    return Examples(*(torch.cat(column) for column in zip(*parts, strict=True)))


def fit_confidence(
    confidence: ConfidenceNetwork,
    examples: Examples,
    seed: int,
    loss: Callable[[Tensor, Tensor, Tensor], Tensor] = confidence_loss,
) -> None:
    def batch_loss(rows: Tensor) -> Tensor:
        logits = examples.logits[rows]
        return loss(confidence(examples.features[rows], logits), logits, examples.labels[rows])

    fit_small(confidence, batch_loss, len(examples.labels), seed)
