"""Training the TCP confidence network, after the classifier and without touching it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from robust_cusp.data.split import Split
from robust_cusp.models.model import Model
from robust_cusp.models.networks.heads import ConfidenceNetwork
from robust_cusp.models.networks.network import is_built_in
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.output import Score
from robust_cusp.runtime.devices import mixed_precision, private_randomness
from robust_cusp.runtime.storage import derived_seed
from robust_cusp.scores.fitting import fit_small
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.losses import confidence_loss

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


def augmented_examples(network: nn.Module, data: ResidentData, recipe: Recipe) -> Examples:
    """A classifier makes few errors on the images it learnt, so they are shifted further until it makes enough."""
    batches = chain.from_iterable(
        data.epoch(256, recipe.shift + extra, recipe.flip, derived_seed("confidence", recipe.seed, extra))
        for extra in range(_MOST_PASSES)
    )
    parts, errors = [], 0
    for images, labels in batches:
        with torch.no_grad(), mixed_precision(data.device, is_built_in(network)):
            output = network(images)
        parts.append((output.features, output.logits, labels))
        if (errors := errors + int((output.prediction != labels).sum())) >= _ENOUGH_ERRORS:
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


def plain_confidence(model: Model, train: Split, recipe: Recipe) -> tuple[Score, int]:
    """CE-TCP (Corbiere et al.): the Dirichlet model's confidence network and examples, but plain squared error.

    Returns the score, and the number of errors that it was trained on.
    """
    network, device = model.module, model.device
    examples = augmented_examples(network, ResidentData(train, device), recipe)
    with private_randomness(recipe.seed, device):
        confidence = ConfidenceNetwork(examples.features.shape[1], examples.logits.shape[1]).to(device)
    fit_confidence(confidence, examples, recipe.seed, partial(confidence_loss, error_weight=1.0, constraint_weight=0.0))
    return (lambda output: -confidence(output.features, output.logits)), examples.errors
