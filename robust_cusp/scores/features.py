"""Scores fitted on the training images' features. The CUSP paper compares with all of them but the trust score."""

import torch
from torch import Tensor, nn

from robust_cusp.models.output import Output, Score
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.scores.fitting import fit_small

_PCA_VARIANCE = 0.95
_CERTIFICATES = 32


def _features(output: Output) -> Tensor:
    assert output.features is not None
    return output.features


def geometrical(weight: Tensor) -> Score:
    """Minus the distance to the nearest decision boundary of the last layer, whose weights these are."""
    lengths = torch.cdist(weight, weight, compute_mode="donot_use_mm_for_euclid_dist").clamp_min(1e-12)

    def score(output: Output) -> Tensor:
        logits, predicted = output.ranking, output.prediction
        distances = (logits.gather(1, predicted[:, None]) - logits) / lengths[predicted]
        return -distances.scatter(1, predicted[:, None], torch.inf).amin(dim=1)

    return score


def nearest_distance(features: Tensor) -> Score:
    """The distance to the nearest training image's features."""
    return lambda output: torch.cdist(_features(output), features).amin(dim=1)


def trust(features: Tensor, labels: Tensor) -> Score:
    """Minus the logarithm of Jiang et al.'s trust score: the distance to the nearest other class over the distance
    to the predicted class."""

    def score(output: Output) -> Tensor:
        distances = torch.cdist(_features(output), features).clamp_min(1e-12)
        is_predicted = labels == output.prediction[:, None]
        return (
            distances.masked_fill(~is_predicted, 1e12).amin(dim=1)
            / distances.masked_fill(is_predicted, 1e12).amin(dim=1)
        ).log()

    return score


def covariance(features: Tensor) -> Score:
    """The predictive variance of Bayesian linear regression on the features, with a unit prior and unit noise."""
    precision = features.cpu().double().T @ features.cpu().double() + torch.eye(features.shape[1])
    whitening = torch.linalg.cholesky(torch.linalg.inv(precision)).to(features)
    return lambda output: (_features(output) @ whitening).square().sum(dim=1)


def pca(features: Tensor) -> Score:
    """The squared error of rebuilding the features from the components that hold 95% of their variance."""
    mean = features.mean(dim=0)
    variances, directions = torch.linalg.eigh(torch.cov(features.cpu().double().T))
    dropped = max(1, int((variances.cumsum(dim=0) <= (1 - _PCA_VARIANCE) * variances.sum()).sum()))
    rest = directions[:, :dropped].to(features)
    return lambda output: ((_features(output) - mean) @ rest).square().sum(dim=1)


def certificates(features: Tensor) -> Score:
    """Tagasovska and Lopez-Paz's orthonormal certificates: the orthonormal directions that map the training features
    closest to zero. With a squared loss these are the last eigenvectors of their second moment."""
    directions = torch.linalg.eigh(features.cpu().double().T @ features.cpu().double()).eigenvectors
    null = directions[:, : max(1, min(_CERTIFICATES, features.shape[1] // 2))].to(features)
    return lambda output: (_features(output) @ null).square().mean(dim=1)


def distillation(features: Tensor, seed: int) -> Score:
    """Burda et al.'s random network distillation: the error of a network that learnt to copy a random one."""
    mean, spread = features.mean(dim=0), features.std()
    with private_randomness(seed, features.device):
        target, student = (
            nn.Sequential(nn.Linear(features.shape[1], 256), nn.ReLU(), nn.Linear(256, 64))
            .requires_grad_(False)
            .to(features.device)
            for _ in range(2)
        )

    def error(rows: Tensor) -> Tensor:
        standard = (rows - mean) / spread
        return (student(standard) - target(standard)).square().mean(dim=1)

    fit_small(student, lambda rows: error(features[rows]).mean(), len(features), seed)
    return lambda output: error(_features(output))
