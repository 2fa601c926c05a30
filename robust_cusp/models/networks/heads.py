"""The parts that sit on a backbone's features. Users can put them on their own backbones."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_cusp.models.output import Output


class CuspHead(nn.Module):
    """Features to a surrogate layer with one unit for each pattern pixel, and from there to the classes.

    Achanta and Tagasovska, "Uncertainty Surrogates for Deep Learning". `patterns` is (classes, C, H, W) in [0, 1].
    """

    patterns: Tensor

    def __init__(self, features: int, patterns: Tensor) -> None:
        super().__init__()
        self.register_buffer("patterns", patterns.float().clone())
        pixels = math.prod(patterns.shape[1:])
        self.surrogate = nn.Linear(features, pixels)
        self.classifier = nn.Linear(pixels, len(patterns))

    def forward(self, features: Tensor) -> Output:
        surrogate = self.surrogate(features)
        return Output(
            self.classifier(surrogate), features, surrogate.unflatten(1, self.patterns.shape[1:]), self.patterns
        )


class LinearHead(nn.Linear):
    def forward(self, features: Tensor) -> Output:  # type: ignore[override]
        return Output(super().forward(features), features)


def dirichlet_output(output: Output) -> Output:
    """Read a head's logits as evidence for concentrations `a = 1 + exp(evidence)`; the new logits are `log a`.

    `log a` is flat for every class without evidence, which would hide those classes from an attack's gradient.
    """
    return replace(output, logits=functional.softplus(output.logits), evidence=output.logits)


class ConfidenceNetwork(nn.Module):
    """Estimates the true class probability from a classifier's features and its largest log-probabilities.

    Tsiligkaridis, "Failure Prediction by Confidence Estimation of Uncertainty-Aware Dirichlet Networks".
    It returns the estimate before the sigmoid.
    """

    def __init__(self, features: int, classes: int, hidden: int = 64) -> None:
        super().__init__()
        self.ranks = min(classes, 5)
        self.from_features = nn.Sequential(nn.Dropout(0.3), nn.Linear(features, hidden))
        self.from_ranks = nn.Linear(self.ranks + 1, hidden)
        self.layers = nn.Sequential(nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, 1))

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        ranked = logits.sort(dim=1, descending=True).values
        log_odds = ranked[:, :1] - ranked[:, 1:].logsumexp(dim=1, keepdim=True)
        ranks = torch.cat([log_odds, ranked[:, : self.ranks] - logits.logsumexp(dim=1, keepdim=True)], dim=1)
        hidden = self.from_features(functional.layer_norm(features, features.shape[1:])) + self.from_ranks(ranks / 3)
        # Starting from the classifier's own log-odds, the network only has to learn a correction.
        return (log_odds + self.layers(hidden)).squeeze(1)


class SwapRedAndBlue(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.float().reshape(-1, 1, 1).clone())
        self.register_buffer("std", std.float().reshape(-1, 1, 1).clone())

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std
