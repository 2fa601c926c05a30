"""The losses of the three methods and of the confidence network."""

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.output import Output

PATTERN_WEIGHT = 0.5


def cusp_loss(output: Output, labels: Tensor, weight: float = PATTERN_WEIGHT) -> Tensor:
    """Cross-entropy plus `weight` times the BCE between the surrogate and the true class's pattern."""
    assert output.surrogate is not None and output.patterns is not None, "cusp_loss needs the output of a CuspHead"
    classification = functional.cross_entropy(output.logits, labels)
    return classification + weight * pattern_loss(output.surrogate, output.patterns[labels])


def pattern_loss(surrogate: Tensor, patterns: Tensor) -> Tensor:
    """Summed over pixels, as in the paper's equation: with a mean the surrogates stay blurred and score worse."""
    return functional.binary_cross_entropy_with_logits(surrogate, patterns, reduction="sum") / len(surrogate)


def dirichlet_loss(
    log_concentrations: Tensor, labels: Tensor, regulariser: Tensor | float = 0.01, order: int = 4
) -> Tensor:
    """The information-aware loss `F + regulariser * R`, averaged over the batch."""
    risk = log_risk(log_concentrations, labels, order).exp()
    return (risk + regulariser * wrong_class_information(log_concentrations, labels)).mean()


def log_risk(log_concentrations: Tensor, labels: Tensor, order: int) -> Tensor:
    """`log F`, where `F ** order` is the expected `sum_k |y_k - p_k| ** order` under the Dirichlet distribution."""
    is_true = functional.one_hot(labels, log_concentrations.shape[1]).bool()
    log_wrong_sum = log_concentrations.masked_fill(is_true, -torch.inf).logsumexp(dim=1)
    each_wrong = _log_rising(log_concentrations, order).masked_fill(is_true, -torch.inf).logsumexp(dim=1)
    numerator = torch.logaddexp(_log_rising(log_wrong_sum, order), each_wrong)
    return (numerator - _log_rising(log_concentrations.logsumexp(dim=1), order)) / order


def wrong_class_information(log_concentrations: Tensor, labels: Tensor) -> Tensor:
    """`R`, which grows with the concentration on wrong classes."""
    is_true = functional.one_hot(labels, log_concentrations.shape[1]).bool()
    # The cap keeps the square finite; no trained model comes near it.
    wrong = log_concentrations.masked_fill(is_true, 0).clamp(max=30).exp()
    curvature = wrong.polygamma(1) - wrong.sum(dim=1, keepdim=True).polygamma(1)
    return 0.5 * ((wrong - 1).square() * curvature).sum(dim=1)


def _log_rising(log_base: Tensor, order: int) -> Tensor:
    """`log(Gamma(a + order) / Gamma(a))` as a sum, because two log-gammas cancel badly for large `a`."""
    log_offsets = torch.arange(order, device=log_base.device, dtype=log_base.dtype).log()
    return torch.logaddexp(log_base[..., None], log_offsets).sum(dim=-1)


def confidence_loss(
    confidence: Tensor,
    logits: Tensor,
    labels: Tensor,
    error_weight: float = 2.0,
    constraint_weight: float = 0.1,
    sharpness: float = 10.0,
) -> Tensor:
    """Squared error to the true class probability, pushed above 1/2 when right and below 1/K when wrong.

    `confidence` is the estimate before its sigmoid. The slides call the three settings zeta, lambda_c and M.
    """
    estimate = confidence.sigmoid()
    squared_error = (estimate - logits.softmax(dim=1).gather(1, labels[:, None]).squeeze(1)).square()
    if_right = squared_error + constraint_weight * torch.sigmoid(-sharpness * (estimate - 0.5))
    if_wrong = squared_error + constraint_weight * torch.sigmoid(sharpness * (estimate - 1 / logits.shape[1]))
    return torch.where(logits.argmax(dim=1) == labels, if_right, error_weight * if_wrong).mean()
