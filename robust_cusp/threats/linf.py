"""Each pixel may change by up to epsilon."""

from functools import cached_property

import torch
from torch import Tensor

from robust_cusp.threats.region import Region, per_image


class LinfBall(Region):
    bounds_each_pixel = True

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        room = self.masked(per_image(self.eps))
        return (self.centre - room).clamp_min_(0), (self.centre + room).clamp_max_(1)

    def distance(self, images: Tensor) -> Tensor:
        return (images - self.centre).abs().amax(dim=(1, 2, 3))

    def start(self, generator: torch.Generator) -> Tensor:
        noise = torch.empty_like(self.centre).uniform_(-1, 1, generator=generator)
        return self.project(noise.mul_(per_image(self.eps)).add_(self.centre))

    def direction(self, gradient: Tensor) -> Tensor:
        return self.masked(gradient.sign())

    def project(self, images: Tensor) -> Tensor:
        inside = images.maximum(self.bounds[0])  # clamp is several times slower with tensors as bounds
        return torch.minimum(inside, self.bounds[1], out=inside)

    def extreme(self, gradient: Tensor) -> Tensor:
        return self.project(self.centre + gradient.sign())

    def snap(self, images: Tensor) -> Tensor:
        low, high = self.bounds
        return self._from_levels((images * 255).round().clamp((low * 255 - 4e-5).ceil(), (high * 255 + 4e-5).floor()))
