"""What the threats share that change few pixels, but those by much."""

from abc import abstractmethod

import torch
from torch import Tensor

from robust_cusp.threats.linf import LinfBall
from robust_cusp.threats.region import Region, per_image, scaled

_LOCAL_EPS = 4 / 255
_CHANCE = 0.6
"""How far a draw strays from the largest gains."""


def uniform_like(values: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(values).uniform_(1e-9, 1, generator=generator)


def chances(gains: Tensor, generator: torch.Generator) -> Tensor:
    """Gumbel's trick: the largest of these are a draw without replacement, which favours large gains."""
    return gains / (-uniform_like(gains, generator).log()).clamp_min(1e-9) ** _CHANCE


class SparseRegion(Region):
    """A gradient says little about so long a step, so the search also trades changed pixels for others."""

    @abstractmethod
    def traded(self, images: Tensor, gradient: Tensor, share: float, generator: torch.Generator) -> Tensor:
        """With about that share of the change made anew, more likely where the gradient promises more."""

    @property
    def local(self) -> Region:
        return LinfBall.around(self.centre, _LOCAL_EPS)

    def start(self, generator: torch.Generator) -> Tensor:
        return self.extreme(self._noise(generator))

    def direction(self, gradient: Tensor) -> Tensor:
        return scaled(self.masked(gradient))

    def moved(self, images: Tensor, gradient: Tensor, length: Tensor) -> Tensor:
        """A length of epsilon takes the steepest value across its whole range."""
        pushed = gradient * torch.where(gradient > 0, images < 1, images > 0)
        return super().moved(images, pushed, length / self.eps.clamp_min(1e-12))

    def redrawn(self, images: Tensor, share: float, generator: torch.Generator) -> Tensor:
        return self.traded(images, self._noise(generator), share, generator)

    def square_start(self, generator: torch.Generator) -> Tensor:
        return self.start(generator)

    def square_proposal(self, images: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """As Sparse-RS (Croce et al.), on Square's schedule."""
        return self.redrawn(images, side**2 / images[0, 0].numel() / 2, generator)

    def _noise(self, generator: torch.Generator) -> Tensor:
        return torch.empty_like(self.centre).normal_(generator=generator)


class PixelRegion(SparseRegion):
    """Some set of pixel positions may take any colours."""

    counts_pixels = True

    @abstractmethod
    def _best_set(self, gains: Tensor) -> Tensor:
        """The allowed positions whose gains, (N, 1, H, W) and none below 0, add up to most."""

    def changed(self, images: Tensor) -> Tensor:
        return (images != self.centre).any(dim=1, keepdim=True)

    def project(self, images: Tensor) -> Tensor:
        clipped = self.within_mask(images.clamp(0, 1))
        gains = ((clipped - self.centre) * (2 * images - clipped - self.centre)).sum(dim=1, keepdim=True)
        return clipped.where(self._best_set(gains), self.centre)

    def extreme(self, gradient: Tensor) -> Tensor:
        colours, gains = self._promises(gradient)
        return colours.where(self._best_set(gains), self.centre)

    def snap(self, images: Tensor) -> Tensor:
        return self._from_levels(images * 255).where(self.changed(images), self.centre)

    def _promises(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's best colour, and what that gains."""
        gradient = self.direction(gradient)
        colours = (self.centre + gradient.sign()).clamp(0, 1)
        return colours, (gradient * (colours - self.centre)).sum(dim=1, keepdim=True)

    @property
    def _whole_eps(self) -> Tensor:
        return per_image(self.eps.long())
