"""Muon for convolutions (Jordan et al., "Muon: An optimizer for hidden layers in neural networks").

torch's own takes matrices only, and always computes in bf16, which is slow on a CPU that emulates it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from robust_cusp.runtime.devices import has_native_bf16

_MOMENTUM = 0.8
# Of an odd polynomial that, applied a few times, takes every singular value from 0 to 1 to roughly 1.
_LINEAR, _CUBIC, _QUINTIC, _ROUNDS = 3.4445, -4.775, 2.0315, 3


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each step made as large along its weakest directions as along its strongest."""

    def __init__(self, kernels: Iterable[Tensor], weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for kernel in kernels:
            by_shape[kernel.shape].append(kernel)
        groups = [{"params": alike} for alike in by_shape.values()]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels, rate = group["params"], group["lr"]
            # With the channels last, as they lie in memory.
            gradients = torch.stack([kernel.grad.permute(0, 2, 3, 1) for kernel in kernels])
            state = self.state[kernels[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = torch.add(gradients, state["momentum"], alpha=_MOMENTUM, out=state["momentum"])
            steps = orthogonalised(gradients.add_(momentum, alpha=_MOMENTUM).flatten(2)).view_as(gradients)
            steps, kept = steps.mul_(rate), 1 - rate * group["weight_decay"]
            for kernel, step in zip(kernels, steps, strict=True):
                kernel.mul_(kept).sub_(step.permute(0, 3, 1, 2))


def orthogonalised(matrices: Tensor) -> Tensor:
    """A batch of matrices with their singular vectors kept, and their larger singular values brought near 1."""
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    matrices = matrices.bfloat16() if has_native_bf16(matrices.device) else matrices
    for _ in range(_ROUNDS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), matrices, beta=_LINEAR)
    return matrices
