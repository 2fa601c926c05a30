"""Random squares and colours, from which each threat makes the proposals of Square Attack."""

import torch
from torch import Tensor


def random_signs(images: Tensor, generator: torch.Generator, *sides: int) -> Tensor:
    return torch.randint(2, (*images.shape[:2], *sides), generator=generator, device=images.device) * 2.0 - 1


def random_window(images: Tensor, side: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """A random square in each image: its mask, and each row's and column's offset from its corner."""
    down, across = (
        torch.arange(size, device=images.device)
        - torch.randint(size - side + 1, (len(images), 1), generator=generator, device=images.device)
        for size in images.shape[2:]
    )
    down, across = down[:, None, :, None], across[:, None, None, :]
    return ((down >= 0) & (down < side)) & ((across >= 0) & (across < side)), down, across
