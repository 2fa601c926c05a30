"""For models such as SigLIP 2, which take an image as a list of patches, and the shape of their grid."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from robust_cusp.errors import InputError

GRID = "spatial_shapes"


def image_from_patches(inputs: Mapping[str, Tensor], side: int) -> Tensor:
    """(C, H, W), from what the processor makes of one picture."""
    rows, columns = inputs[GRID][0].tolist()
    patches = inputs["pixel_values"][0, : rows * columns].reshape(rows, columns, side, side, -1)
    return patches.permute(4, 0, 2, 1, 3).reshape(-1, rows * side, columns * side)


def cut_into_patches(side: int, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """A forward pre-hook, so that the weights keep their names. All images have one size, so none needs padding."""
    (images,) = inputs
    count, channels, height, width = images.shape
    if height % side or width % side:
        raise InputError(
            f"The model cuts images into patches of {side}x{side}, and these are {height}x{width}. Give a --resize "
            f"whose sides are multiples of {side}."
        )
    rows, columns = height // side, width // side
    patches = images.reshape(count, channels, rows, side, columns, side).permute(0, 2, 4, 3, 5, 1)
    mask = images.new_ones(count, rows * columns, dtype=torch.int32)
    return patches.reshape(count, rows * columns, -1), mask, torch.tensor([[rows, columns]] * count)
