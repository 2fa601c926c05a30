"""The images within reach of an attacker. Attacks reach a threat through these operations alone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from robust_cusp.threats.squares import random_signs, random_window

_INERTIA = 0.3


def per_image(values: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over its pixels."""
    return values.view(-1, 1, 1, 1)


def l2_norm(images: Tensor) -> Tensor:
    # sum() adds in pairs, which stays accurate on large images where vector_norm drifts.
    return images.square().sum(dim=(1, 2, 3)).sqrt()


def scaled(vectors: Tensor) -> Tensor:
    """With a largest entry of 1, or 0."""
    return vectors / vectors.abs().amax(dim=(1, 2, 3), keepdim=True).clamp_min(torch.finfo(vectors.dtype).tiny)


def unit(vectors: Tensor) -> Tensor:
    """Length 1, or 0. Scaling first keeps the squares of tiny gradients from underflowing."""
    vectors = scaled(vectors)
    return vectors / per_image(l2_norm(vectors).clamp_min(1e-12))


@dataclass(frozen=True, eq=False)
class Region(ABC):
    """For each image, the points of [0, 1] within its own epsilon of it."""

    centre: Tensor
    eps: Tensor
    mask: Tensor | None = None
    """Which pixels may change at all: (height, width), the same for every image."""
    memory: dict[bytes, float] = field(default_factory=dict)
    """For a region that cannot measure an image, the sizes of those that it has made."""
    bounds_each_pixel: ClassVar[bool] = False
    """What one pixel may do does not depend on the others."""
    counts_pixels: ClassVar[bool] = False
    """A small change to a pixel costs as much as a large one."""

    @classmethod
    def around(cls, centre: Tensor, eps: Tensor | float, **more: Any) -> Self:
        sizes = torch.as_tensor(eps, dtype=centre.dtype, device=centre.device)
        return cls(centre, sizes.expand(len(centre)).contiguous(), **more)

    def like(self, centre: Tensor, eps: Tensor | float) -> Self:
        """The same threat, for other images or sizes."""
        return self.around(centre, eps, mask=self.mask, memory=self.memory)

    @property
    def local(self) -> "Region":
        """Where a sound gradient must predict what a step does."""
        return self

    def masked(self, change: Tensor) -> Tensor:
        """A change or a gradient, with 0 at the pixels that must stay."""
        return change if self.mask is None else change * self.mask

    def within_mask(self, images: Tensor) -> Tensor:
        return images if self.mask is None else images.where(self.mask, self.centre)

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, centre=self.centre[rows], eps=self.eps[rows])

    def contains(self, images: Tensor) -> Tensor:
        """False for an image with a NaN. The tolerance is float32 rounding."""
        allowed = (images >= 0) & (images <= 1)
        if self.mask is not None:
            allowed &= self.mask | (images == self.centre)
        return allowed.flatten(1).all(dim=1) & (self.distance(images) <= self.reach(self.eps))

    @staticmethod
    def reach(eps: Tensor) -> Tensor:
        return eps * (1 + 2e-6) + 2e-7 * (eps > 0)

    @abstractmethod
    def distance(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def start(self, generator: torch.Generator) -> Tensor:
        """A random point."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The steepest step of length 1, as a new tensor."""

    def moved(self, images: Tensor, gradient: Tensor, length: Tensor) -> Tensor:
        """After the steepest step of each image's own length, which may leave the region."""
        return self.direction(gradient).mul_(per_image(length)).add_(images)

    def stepped(self, images: Tensor, trail: Tensor, gradient: Tensor, share: float) -> tuple[Tensor, Tensor]:
        """The next point of a search whose steps are this `share` of epsilon, and its next `trail`, which is what it
        keeps between steps: at first the start, and here the last point, for inertia."""
        moved = self.project(self.moved(images, gradient, self.eps * share))
        return self.project(moved.add_(images - trail, alpha=_INERTIA)), images

    @abstractmethod
    def project(self, images: Tensor) -> Tensor:
        """The nearest point."""

    @abstractmethod
    def extreme(self, gradient: Tensor) -> Tensor:
        """The point that maximises a linear function with this gradient."""

    def redrawn(self, images: Tensor, share: float, generator: torch.Generator) -> Tensor:
        """With about that share of the values taken from a random point."""
        chosen = torch.rand(images.shape, generator=generator, device=images.device) < share
        return self.project(self.start(generator).where(chosen, images))

    def snap(self, images: Tensor) -> Tensor:
        """A nearby 8-bit image, inside the region whenever the centre is 8-bit itself."""
        shift = (images - self.centre) * 255
        return self._from_levels(self.centre * 255 + (shift + 1e-3 * shift.sign()).trunc())

    def _from_levels(self, levels: Tensor) -> Tensor:
        return self.within_mask(levels.round().clamp(0, 255).abs() / 255)

    def _snapped_within(self, images: Tensor, power: int) -> Tensor:
        """For the ball of this norm: each value is rounded toward the centre, then the other way for as many as the
        budget allows. A centre that is not 8-bit pays for its own rounding first."""
        centre, budget = self.centre.flatten(1) * 255, (self.eps[:, None] * 255) ** power
        rounding = torch.nn.functional.hardshrink(centre.round() - centre, 1e-3)
        left = 1 - (rounding.abs() ** power).sum(dim=1, keepdim=True) / budget.clamp_min(1e-12)
        shift = (images - self.centre).flatten(1) * 255 * left.clamp_min(0) ** (1 / power) - rounding
        inward = (shift + 1e-3 * shift.sign()).trunc()
        order = (shift - inward).abs().argsort(dim=1, descending=True, stable=True)
        spent = (inward + rounding).abs() ** power
        cost = ((inward + shift.sign() + rounding).abs() ** power - spent).gather(1, order).cumsum(dim=1)
        affordable = cost <= budget - spent.sum(dim=1, keepdim=True)
        outward = torch.zeros_like(affordable).scatter(1, order, affordable) & ((shift - inward).abs() > 1e-3)
        return self._from_levels((centre.round() + inward + outward * shift.sign()).view_as(images))

    def square_start(self, generator: torch.Generator) -> Tensor:
        """Vertical stripes."""
        return self.extreme(random_signs(self.centre, generator, 1, self.centre.shape[3]).expand_as(self.centre))

    def square_proposal(self, images: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """The images with one square repainted."""
        mask, signs = (
            random_window(images, side, generator, self.mask)[0],
            random_signs(images, generator, 1, 1).expand_as(images),
        )
        painted = self.extreme(signs)
        # A square that already has the drawn colour would waste its query, so it gets the opposite one.
        unchanged = ((painted - images) * mask).abs().amax(dim=(1, 2, 3), keepdim=True) < 1e-7
        return self.project(torch.where(mask, torch.where(unchanged, self.extreme(-signs), painted), images))
