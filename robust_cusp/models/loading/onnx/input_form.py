"""From our images to the layout and range of a graph's input."""

import math
from collections.abc import Iterable
from itertools import accumulate
from operator import mul

import numpy as np
from onnx import ValueInfoProto, helper
from torch import Tensor, nn

_COLOURS = (1, 3, 4)
Sides = list[int | None]
"""None where the graph leaves a side open."""


def _sides_of(value: ValueInfoProto) -> Sides:
    return [side.dim_value if side.dim_value > 0 else None for side in value.type.tensor_type.shape.dim]


def _has_batch_axis(sides: Sides, outputs: list[Sides]) -> bool:
    """Not (784,), (28, 28), (3, 224, 224) or (224, 224, 3), unless an output has a row for each of the first side."""
    if len(sides) > 1 and sides[0] and any(len(output) > 1 and output[0] == sides[0] for output in outputs):
        return True
    if len(sides) == 1 or (len(sides) == 3 and sides[0] == 3):
        return False
    is_one_grey_image = len(sides) == 2 and sides[0] is not None and sides[0] == sides[1] and sides[0] > 1
    is_one_picture = (
        len(sides) == 3 and sides[2] in _COLOURS and sides[0] != 1 and (sides[0] is None) == (sides[1] is None)
    )
    return not (is_one_grey_image or is_one_picture)


class InputForm(nn.Module):
    def __init__(self, graph_input: ValueInfoProto, outputs: Iterable[ValueInfoProto]) -> None:
        super().__init__()
        kind = graph_input.type.tensor_type
        sides = _sides_of(graph_input) or [None] * 4
        self.name, self.dtype = graph_input.name, helper.tensor_dtype_to_np_dtype(kind.elem_type)
        self.in_bytes, self.black = self.dtype in (np.uint8, np.int8), -128 * (self.dtype == np.int8)
        self.has_batch_axis = _has_batch_axis(sides, list(map(_sides_of, outputs)))
        self.fixed_batch, self.sides = (sides[0], sides[1:]) if self.has_batch_axis else (1, sides)
        """The sides of one image."""
        self.channels_last = len(self.sides) > 1 and self.sides[-1] in _COLOURS and self.sides[0] not in _COLOURS

    @property
    def is_flat(self) -> bool:
        """Then the shape does not tell where the channels are."""
        return sum(side != 1 for side in self.sides) == 1

    def forward(self, images: Tensor) -> Tensor:
        """With a batch axis in any case. Images of the wrong size go on as they are, for onnxruntime to refuse."""
        images = images * 255 + self.black if self.in_bytes else images
        images = images.movedim(1, -1) if self.channels_last else images
        known = [side for side in self.sides if side is not None]
        if known == self.sides:
            # Axes may be merged, and axes of length one added, but no row may be cut in another place.
            cuts = {1, *accumulate(images.shape[1:], mul)}
            fits = math.prod(known) == images[0].numel() and cuts >= set(accumulate(known, mul))
            return images.reshape(len(images), *known) if fits else images
        return images.flatten(1) if len(self.sides) == 1 else images.squeeze(1) if len(self.sides) == 2 else images

    def feed(self, batch: Tensor) -> np.ndarray:
        """What onnxruntime takes, from a batch in this form."""
        batch = batch.round().clamp(self.black, self.black + 255) if self.in_bytes else batch
        return np.ascontiguousarray((batch if self.has_batch_axis else batch[0]).numpy(), self.dtype)

    def rows(self, result: Tensor) -> Tensor:
        """An output, with a row for each image."""
        return result if self.has_batch_axis else result.reshape(1, -1)
