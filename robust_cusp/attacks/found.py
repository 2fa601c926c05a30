"""What every iterative attack returns: the best point it met for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robust_cusp.attacks.objectives import Reading
from robust_cusp.threats.region import per_image


@dataclass
class Found:
    images: Tensor
    value: Tensor
    success: Tensor
    late_gain: Tensor
    """How much the best value rose over the last quarter of the steps."""

    @classmethod
    def at(cls, images: Tensor, reading: Reading) -> "Found":
        return cls(images.clone(), reading.value.clone(), reading.success.clone(), torch.zeros_like(reading.value))

    @classmethod
    def nothing(cls, images: Tensor) -> "Found":
        value = images.new_full((len(images),), -torch.inf)
        return cls.at(images, Reading(value, torch.zeros_like(value, dtype=torch.bool)))

    def __getitem__(self, rows: Tensor) -> "Found":
        return Found(self.images[rows], self.value[rows], self.success[rows], self.late_gain[rows])

    def keep_better(
        self, images: Tensor, reading: Reading, rows: Tensor | slice = slice(None), late: bool = False
    ) -> Tensor:
        """A success beats any failure; otherwise the higher value wins. Returns where the new point did."""
        value, success = self.value[rows], self.success[rows]
        better = torch.where(reading.success == success, reading.value > value, reading.success)
        if late:
            self.late_gain[rows] += (reading.value - value).where(better, 0).nan_to_num(0, 0, 0)
        self.images[rows] = torch.where(per_image(better), images, self.images[rows])
        self.value[rows] = torch.where(better, reading.value, value)
        self.success[rows] = success | reading.success
        return better


def still_open(found: Found, rows: Tensor, taken: int, interval: int = 4) -> Tensor | None:
    """The places in `rows` of the images that have not succeeded; None to go on with all.

    Finding out waits for an accelerator, which then stands idle. So there it is done once in `interval` steps.
    """
    if rows.device.type != "cpu" and (taken + 1) % interval:
        return None
    kept = (~found.success[rows]).nonzero()[:, 0]
    return kept if len(kept) < len(rows) else None
