"""Training the small networks that sit beside a frozen classifier."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robust_cusp.runtime.devices import private_randomness


def fit_small(
    module: nn.Module,
    batch_loss: Callable[[Tensor], Tensor],
    count: int,
    seed: int,
    steps: int = 600,
    batch_size: int = 256,
) -> None:
    """Minimise `batch_loss` over random rows of `count` stored examples, then freeze the module."""
    device = next(module.parameters()).device
    optimiser = torch.optim.AdamW(module.requires_grad_().train().parameters(), lr=2e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    with private_randomness(seed, device), torch.enable_grad():
        for _ in range(steps):
            optimiser.zero_grad()
            batch_loss(torch.randint(count, (min(count, batch_size),), device=device)).backward()
            optimiser.step()
            schedule.step()
    module.requires_grad_(False).eval()
