"""Sends a costly attack only to the images that it has shown it might break."""

from dataclasses import dataclass

import torch
from torch import Tensor

_PACKED_VALUES = 4_000_000


def pairs_at_once(images: Tensor) -> int:
    """How many pairs of an image and a rival class an attack may hold: no fewer than the chunk has images."""
    return max(len(images), _PACKED_VALUES // images[0].numel())


@dataclass
class Budget:
    """An image's gap is how far the attacks so far have left it from breaking.

    The attack is probed on the closest images until it has failed on `probes` of them. After that it gets every
    image whose gap is within `safety` times the most that it has ever closed, so it widens while it makes progress.
    """

    probes: int
    safety: float
    failures: int = 0
    reach: float = 0.0

    def admit(self, gaps: Tensor) -> Tensor:
        admitted = gaps <= self.safety * self.reach
        if self.failures < self.probes:
            admitted[gaps.argsort(stable=True)[: self.probes]] = True
        return admitted

    def record(self, gaps_before: Tensor, gaps_after: Tensor) -> None:
        self.failures += int((gaps_after > 0).sum())
        closed = (gaps_before - gaps_after).nan_to_num(nan=0, posinf=torch.inf)
        self.reach = max(self.reach, float(closed.max()))
