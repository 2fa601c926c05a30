"""Scores that need nothing but the model's output."""

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.output import Output, Score


def _relative_to_prediction(output: Output) -> Tensor:
    """Each other logit minus the predicted one, which itself becomes -inf."""
    predicted = output.prediction[:, None]
    return (output.logits - output.logits.gather(1, predicted)).scatter(1, predicted, -torch.inf)


def max_softmax(output: Output) -> Tensor:
    """`log((1 - p) / p)` for the largest probability `p`. It ranks as `1 - p` does, but does not tie as `p` nears 1."""
    return _relative_to_prediction(output).logsumexp(dim=1)


def entropy(output: Output) -> Tensor:
    """The softmax's entropy in nats, computed from the gaps to the top logit so that small values survive."""
    gaps = (output.logits - output.logits.amax(dim=1, keepdim=True)).clamp_min(-1e4)  # 0 times -inf is NaN
    others = gaps.exp().scatter(1, output.logits.argmax(dim=1, keepdim=True), 0)
    rest = others.sum(dim=1)
    return rest.log1p() - (others * gaps).sum(dim=1) / (1 + rest)


def functional_margin(output: Output) -> Tensor:
    """`log(1 - (p1 - p2))` for the two largest probabilities."""
    others = _relative_to_prediction(output)
    log_rest = others.logsumexp(dim=1)
    return torch.logaddexp(log_rest, others.amax(dim=1)) - functional.softplus(log_rest)


def _surrogate_and_pattern(output: Output) -> tuple[Tensor, Tensor]:
    assert output.surrogate is not None and output.patterns is not None
    return output.surrogate.flatten(1), output.patterns[output.prediction].flatten(1)


def cusp_mse(output: Output) -> Tensor:
    """Mean squared difference between the surrogate and the predicted class's pattern (Achanta and Tagasovska)."""
    surrogate, pattern = _surrogate_and_pattern(output)
    # Written through both tails of the sigmoid, so that a white pixel's error does not round to zero.
    return (surrogate.sigmoid() * (1 - pattern) - (-surrogate).sigmoid() * pattern).square().mean(dim=1)


def cusp_bce(output: Output) -> Tensor:
    """Mean binary cross-entropy between the surrogate and the predicted class's pattern."""
    surrogate, pattern = _surrogate_and_pattern(output)
    return (functional.softplus(surrogate) * (1 - pattern) + functional.softplus(-surrogate) * pattern).mean(dim=1)


def dirichlet_tcp(output: Output) -> Tensor:
    """`log((1 - c) / c)` for the confidence network's estimate `c` of the true class probability (Tsiligkaridis)."""
    assert output.confidence is not None
    return -output.confidence


def direct_scores(output: Output) -> dict[str, Score]:
    """The scores that every run reports for a model with this output. The last one is the model's own."""
    scores: dict[str, Score] = {"entropy": entropy, "max-softmax": max_softmax}
    if output.surrogate is not None and output.patterns is not None:
        scores |= {"cusp-bce": cusp_bce, "cusp-mse": cusp_mse}
    if output.confidence is not None:
        scores["dirichlet-tcp"] = dirichlet_tcp
    return scores
