"""The image may turn about its middle by up to epsilon degrees, and then shift. What comes into view is black."""

import hashlib

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.threats.region import Region, per_image

DEGREES_A_SIDE = 300
"""Each shift may be epsilon over this of its side, so that 30 degrees go with 10% (Engstrom et al.)."""


class Poses(Region):
    """A pose is an angle and two shifts, each from -1 to 1 as a share of what epsilon allows.

    Pixels do not show their pose, so the region holds only the images that it has `drawn` itself, and the centre.
    """

    def seen_from(self, poses: Tensor) -> Tensor:
        degrees, (height, width) = poses * self.eps[:, None], self.centre.shape[2:]
        cosine, sine = degrees[:, 0].deg2rad().cos(), degrees[:, 0].deg2rad().sin()
        # From each place in the result to where it is read, both from -1 to 1 along each side.
        turn = torch.stack([cosine, sine * height / width, -sine * width / height, cosine], dim=1).view(-1, 2, 2)
        shift = -(turn * (2 / DEGREES_A_SIDE * degrees[:, None, 1:])).sum(dim=2, keepdim=True)
        grid = functional.affine_grid(torch.cat([turn, shift], dim=2), list(self.centre.shape), align_corners=False)
        return functional.grid_sample(self.centre, grid, align_corners=False).clamp_(0, 1)

    def drawn(self, poses: Tensor) -> Tensor:
        return self._remembered(self.seen_from(poses), poses.abs().amax(dim=1).clamp_min(1e-6) * self.eps)

    def distance(self, images: Tensor) -> Tensor:
        sizes = torch.tensor([self.memory.get(key, torch.inf) for key in self._keys(images)], device=images.device)
        return sizes.where((images != self.centre).flatten(1).any(dim=1), 0)

    def start(self, generator: torch.Generator) -> Tensor:
        return self.drawn(2 * torch.rand(len(self), 3, generator=generator, device=self.eps.device) - 1)

    def project(self, images: Tensor) -> Tensor:
        return images.where(per_image(self.contains(images)), self.centre)

    def snap(self, images: Tensor) -> Tensor:
        return self._remembered(self._from_levels(images * 255), self.distance(images))

    def direction(self, gradient: Tensor) -> Tensor:
        """No change to the pixels alone is a step here."""
        return torch.zeros_like(gradient)

    def extreme(self, gradient: Tensor) -> Tensor:
        return self.centre

    def _remembered(self, images: Tensor, sizes: Tensor) -> Tensor:
        for key, size in zip(self._keys(images), sizes.tolist(), strict=True):
            self.memory[key] = min(size, self.memory.get(key, size))
        return images

    def _keys(self, images: Tensor) -> list[bytes]:
        pairs = torch.cat([self.centre, images], dim=1).add(0.0).cpu().contiguous().numpy()  # -0.0 becomes 0.0
        return [hashlib.sha256(pair).digest() for pair in pairs]
