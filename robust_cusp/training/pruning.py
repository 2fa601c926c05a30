"""Weights that pruning set to zero, which fine-tuning would otherwise fill in again."""

from functools import partial

import torch
from torch import Tensor, nn

_EVIDENTLY_PRUNED = 0.02
"""The share of zeros in a matrix that chance and float16 do not explain."""


def pruned_entries(module: nn.Module) -> list[tuple[nn.Parameter, Tensor]]:
    """Each weight that has some, and where they are. A tensor of nothing but zeros may just have started so: it counts
    only if it is a matrix or kernel, and others of those are pruned too."""
    zeros = [(weight, weight == 0) for weight in module.parameters() if weight.is_floating_point()]
    in_part = [(weight, is_zero) for weight, is_zero in zeros if is_zero.any() and not is_zero.all()]
    if not any(weight.ndim > 1 and is_zero.float().mean() > _EVIDENTLY_PRUNED for weight, is_zero in in_part):
        return in_part
    return in_part + [(weight, is_zero) for weight, is_zero in zeros if weight.ndim > 1 and is_zero.all()]


def keep_pruned(module: nn.Module) -> None:
    """AdamW does not move a zero whose gradient has always been zero."""
    for weight, is_zero in pruned_entries(module):
        weight.register_hook(partial(torch.masked_fill, mask=is_zero, value=0))
