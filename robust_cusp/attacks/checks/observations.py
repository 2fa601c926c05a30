"""What the probe has seen so far. A check that was not run has no entry."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from robust_cusp.attacks.checks.kinds import Check, is_few


@dataclass
class Observations:
    suspects: Tensor
    """For each probed image, whether it failed a check."""
    checks: list[Check] = field(default_factory=list)
    masked: bool = False
    """The gradient is of no use on many images."""
    has_gradient: bool = True

    @classmethod
    def of(cls, images: Tensor) -> "Observations":
        return cls(torch.zeros(len(images), dtype=torch.bool, device=images.device))

    def add(self, check: Check, failed: Tensor | None = None) -> Check:
        """`failed` marks the probed images that show the failure, where those are known."""
        if failed is not None and check.seen:
            self.suspects |= failed
            check = check.isolated() if is_few(int(failed.sum()), len(failed)) else check
        self.checks.append(check)
        return check
