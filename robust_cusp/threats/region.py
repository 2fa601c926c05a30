"""The images within reach of an attacker. Only this module knows about norms and the pixel box."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

_NEWTON_STEPS = 8


def per_image(values: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over its pixels."""
    return values.view(-1, 1, 1, 1)


def l2_norm(images: Tensor) -> Tensor:
    # sum() adds in pairs, which stays accurate on large images where vector_norm drifts.
    return images.square().sum(dim=(1, 2, 3)).sqrt()


def unit(vectors: Tensor) -> Tensor:
    """Length 1, or 0. Dividing by the largest entry first keeps the squares of tiny gradients from underflowing."""
    vectors = vectors / vectors.abs().amax(dim=(1, 2, 3), keepdim=True).clamp_min(torch.finfo(vectors.dtype).tiny)
    return vectors / per_image(l2_norm(vectors).clamp_min(1e-12))


@dataclass(frozen=True, eq=False)
class Region(ABC):
    """For each image, the points of [0, 1] within its own epsilon of it."""

    centre: Tensor
    eps: Tensor
    norm: ClassVar[str]

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, centre=self.centre[rows], eps=self.eps[rows])

    def contains(self, images: Tensor) -> Tensor:
        """False for an image with a NaN. The tolerance is float32 rounding."""
        in_box = ((images >= 0) & (images <= 1)).flatten(1).all(dim=1)
        return in_box & (self.distance(images) <= self.reach(self.eps))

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
        """The steepest step of length 1."""

    @abstractmethod
    def project(self, images: Tensor) -> Tensor:
        """The nearest point."""

    @abstractmethod
    def extreme(self, gradient: Tensor) -> Tensor:
        """The point that maximises a linear function with this gradient."""

    @abstractmethod
    def snap(self, images: Tensor) -> Tensor:
        """A nearby 8-bit image, inside the ball whenever the centre is 8-bit itself."""


class LinfBall(Region):
    norm = "linf"

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        return (self.centre - per_image(self.eps)).clamp_min(0), (self.centre + per_image(self.eps)).clamp_max(1)

    def distance(self, images: Tensor) -> Tensor:
        return (images - self.centre).abs().amax(dim=(1, 2, 3))

    def start(self, generator: torch.Generator) -> Tensor:
        noise = torch.empty_like(self.centre).uniform_(-1, 1, generator=generator)
        return self.project(self.centre + per_image(self.eps) * noise)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, images: Tensor) -> Tensor:
        return images.clamp(*self.bounds)

    def extreme(self, gradient: Tensor) -> Tensor:
        return self.project(self.centre + gradient.sign())

    def snap(self, images: Tensor) -> Tensor:
        low, high = self.bounds
        return (images * 255).round().clamp((low * 255 - 4e-5).ceil(), (high * 255 + 4e-5).floor()).abs() / 255


class L2Ball(Region):
    norm = "l2"

    def distance(self, images: Tensor) -> Tensor:
        return l2_norm(images - self.centre)

    def start(self, generator: torch.Generator) -> Tensor:
        noise = unit(torch.empty_like(self.centre).normal_(generator=generator))
        length = self.eps * torch.empty_like(self.eps).uniform_(generator=generator)
        return (self.centre + per_image(length) * noise).clamp(0, 1)

    def direction(self, gradient: Tensor) -> Tensor:
        return unit(gradient)

    def project(self, images: Tensor) -> Tensor:
        return self._stretched(images - self.centre, most=1.0)

    def extreme(self, gradient: Tensor) -> Tensor:
        return self._stretched(unit(gradient), most=1e15)

    def snap(self, images: Tensor) -> Tensor:
        """Round each pixel toward the centre, then the other way for as many as the budget allows."""
        shift = (images - self.centre).flatten(1) * 255
        inward = (shift + 1e-3 * shift.sign()).trunc()
        order = (shift - inward).abs().argsort(dim=1, descending=True, stable=True)
        cost = (2 * inward.abs() + 1).gather(1, order).cumsum(dim=1)
        affordable = cost <= ((self.eps * 255).square() - inward.square().sum(dim=1))[:, None]
        outward = torch.zeros_like(affordable).scatter(1, order, affordable) & ((shift - inward).abs() > 1e-3)
        levels = self.centre * 255 + (inward + outward * shift.sign()).view_as(images)
        return levels.round().clamp(0, 255).abs() / 255

    def _stretched(self, offset: Tensor, most: float) -> Tensor:
        """`clip(centre + t * offset)` for the largest `t <= most` that stays in the ball.

        Scaling first and clipping afterwards would waste the budget on pixels that cannot move. The squared distance
        is concave and piecewise linear in `t ** 2`, so Newton's method approaches the answer from inside the ball.
        """
        slope = offset.square().flatten(1)
        room = torch.where(offset > 0, 1 - self.centre, self.centre).square().flatten(1)
        # Storing the result moves each pixel by up to half a float32 step, which on a large image adds up.
        budget = (self.eps - 2**-25 * slope.shape[1] ** 0.5).clamp_min(0).square()[:, None]
        scale = torch.zeros_like(budget)
        for _ in range(_NEWTON_STEPS if most > 1 else _NEWTON_STEPS // 2):
            reached = scale * slope
            spare = (budget - torch.minimum(reached, room).sum(dim=1, keepdim=True)).clamp_min(0)
            rate = (slope * (reached < room)).sum(dim=1, keepdim=True).clamp_min(1e-30)
            scale = (scale + spare / rate).clamp_max(most**2)
        return (self.centre + per_image(scale.sqrt()) * offset).clamp(0, 1)


def make_region(norm: str, centre: Tensor, eps: Tensor | float) -> Region:
    radius = torch.as_tensor(eps, dtype=centre.dtype, device=centre.device).expand(len(centre)).contiguous()
    return LinfBall(centre, radius) if norm == "linf" else L2Ball(centre, radius)
