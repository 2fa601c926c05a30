"""The training set, on the device while there is room, shuffled and augmented a batch at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.data.limits import MAX_RESIDENT_BYTES, check_bytes
from robust_cusp.data.split import Split
from robust_cusp.runtime.devices import is_out_of_memory

_SMALLEST_SIDE = 16


class ResidentData:
    def __init__(self, split: Split, device: torch.device) -> None:
        check_bytes(4 * len(split) * math.prod(split.shape), MAX_RESIDENT_BYTES, "The training set")
        self.device = device
        try:
            self.images = torch.empty(len(split), *split.shape, device=device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.images = torch.empty(len(split), *split.shape)
        start = 0
        for part in split.chunks():
            self.images[start : start + len(part)] = torch.from_numpy(part.images())
            start += len(part)
        self.labels = torch.from_numpy(split.labels).to(device)

    def move_to_cpu(self) -> bool:
        """Returns whether that freed any of the device's memory."""
        before, self.images = self.images.device, self.images.cpu()
        return before != self.images.device

    def batch_count(self, batch_size: int) -> int:
        # Batch norm cannot train on a single image.
        return min(math.ceil(len(self.labels) / batch_size), len(self.labels) // 2)

    def epoch(self, batch_size: int, shift: int, flip: bool, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every image once, in batches of near-equal size. The draws depend on the seed alone, not on the device."""
        generator = torch.Generator().manual_seed(seed)
        count, device = len(self.labels), self.device
        order = torch.randperm(count, generator=generator).to(device)
        offsets = torch.randint(2 * shift + 1, (count, 2), generator=generator).to(device)
        mirrored = (torch.rand(count, generator=generator) < 0.5 * flip).to(device)
        for rows in order.tensor_split(self.batch_count(batch_size)):
            images = self.images[rows.to(self.images.device)].to(device)
            yield _shifted(images, shift, offsets[rows], mirrored[rows]), self.labels[rows]


def shrunk(images: Tensor, scale: float) -> Tensor:
    """To sides that halve evenly twice, of at least 16 pixels."""
    size = [min(side, max(_SMALLEST_SIDE, int(side * scale / 4) * 4)) for side in images.shape[2:]]
    return images if scale == 1 else functional.interpolate(images, size, mode="bilinear", antialias=True)


def _shifted(images: Tensor, shift: int, offsets: Tensor, mirrored: Tensor) -> Tensor:
    height, width = images.shape[2:]
    windows = functional.pad(images, [shift] * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    crops = windows[torch.arange(len(images), device=images.device), :, offsets[:, 0], offsets[:, 1]]
    return torch.where(mirrored[:, None, None, None], crops.flip(3), crops)
