"""The scale of a model's logits, which classes that it has switched off must not set."""

import math

import torch
from torch import Tensor

_MASK_GAP = 50
_OUT_OF_REACH, _STILL = 10, 1.1


def constant_classes(logits: Tensor) -> Tensor:
    return (logits == logits[:1]).all(dim=0)


def typical_spread(logits: Tensor) -> float:
    """The gap between an image's largest logit and the mean of its leading ones. Those end where the next is many
    times further behind, as one masked with -1e9 is."""
    if (moving := ~constant_classes(logits)).sum() > 1:
        logits = logits[:, moving]
    ranked = logits.sort(dim=1, descending=True).values
    behind = (ranked[:, :1] - ranked).nan_to_num(nan=torch.inf, posinf=torch.inf)
    typical = behind.median(dim=0).values
    masked = (typical[2:] > _MASK_GAP * typical[1:-1]) & (typical[1:-1] > 0)
    leading = 2 + int((masked.cumsum(dim=0) == 0).sum())
    spread = float(behind[:, 1:leading].sum(dim=1).median()) / leading
    return spread if 0 < spread < math.inf else 1.0


def absent_classes(logits: Tensor) -> Tensor:
    """Those that stay so far behind on all of these images that no attack should aim at them: fixed, or, after a
    log-softmax, moving by next to nothing of that distance."""
    behind = logits.amax(dim=1, keepdim=True) - logits
    nearest, furthest = behind.aminmax(dim=0)
    still = constant_classes(logits) | (furthest < _STILL * nearest)
    absent = still & (nearest > _OUT_OF_REACH * typical_spread(logits))
    # If other classes are as far behind at times, the model shows only its leading ones, and any may come to lead.
    comes_and_goes = absent.any() and (behind[:, ~absent] >= nearest[absent].min() / _STILL).any()
    return absent if (~absent).sum() > 1 and not comes_and_goes else torch.zeros_like(absent)


def rounding_scale(logits: Tensor) -> Tensor:
    """For each logit, the size to which its rounding error is in proportion."""
    sizes = logits.nan_to_num(0, 0, 0).abs()
    return sizes.clamp_min(float(logits.amax(dim=1).nan_to_num(0, 0, 0).abs().max()) + typical_spread(logits))
