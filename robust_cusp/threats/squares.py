"""Random squares and colours, from which each threat makes the proposals of Square Attack."""

import torch
from torch import Tensor


def random_signs(images: Tensor, generator: torch.Generator, *sides: int) -> Tensor:
    return torch.randint(2, (*images.shape[:2], *sides), generator=generator, device=images.device) * 2.0 - 1


def random_window(
    images: Tensor, side: int, generator: torch.Generator, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """A random square in each image, around one of the pixels of any `mask`: which pixels it holds, and each row's and
    column's offset from its corner."""
    count, sizes = (len(images), 1), images.shape[2:]
    corners = [torch.randint(size - side + 1, count, generator=generator, device=images.device) for size in sizes]
    if mask is not None:
        held = mask.flatten().float().multinomial(len(images), replacement=True, generator=generator)[:, None]
        middles = (held // sizes[1], held % sizes[1])
        corners = [(middle - side // 2).clamp(0, size - side) for middle, size in zip(middles, sizes, strict=True)]
    down, across = (
        torch.arange(size, device=images.device) - first for size, first in zip(sizes, corners, strict=True)
    )
    down, across = down[:, None, :, None], across[:, None, None, :]
    return ((down >= 0) & (down < side)) & ((across >= 0) & (across < side)), down, across
