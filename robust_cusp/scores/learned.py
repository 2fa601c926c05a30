"""CUSP's learned distance: a light CNN that tells from the surrogate whether the prediction is right."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_cusp.models.output import Output, Score
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.scores.direct import cusp_mse
from robust_cusp.scores.fitting import fit_small

FOCAL_GAMMA = 2


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
    return ((1 - (-cross_entropy).exp()) ** FOCAL_GAMMA * cross_entropy).mean()


def _planes(output: Output) -> Tensor:
    """The surrogate, the predicted class's pattern, and their MSE as a constant plane."""
    assert output.surrogate is not None and output.patterns is not None
    error = ((cusp_mse(output) + 1e-8).log() / 4 + 2).view(-1, 1, 1, 1).expand_as(output.surrogate[:, :1])
    return torch.cat([output.surrogate.sigmoid(), output.patterns[output.prediction], error], dim=1)


def cusp_cnn(held_out: Output, labels: Tensor, seed: int) -> Score:
    """The CNN's log-odds that the prediction is wrong. It is fitted on images that the classifier never saw."""
    planes, right = _planes(held_out), held_out.prediction == labels
    with private_randomness(seed, planes.device):
        cnn = nn.Sequential(
            *(nn.Conv2d(planes.shape[1], 16, 3, 2, 1), nn.SiLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.SiLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1), nn.Flatten(0)),
        ).to(planes.device)
    fit_small(cnn, lambda rows: focal_loss(cnn(planes[rows]), right[rows]), len(right), seed, batch_size=128)
    return lambda output: -cnn(_planes(output))
