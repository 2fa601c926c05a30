"""The change may have a Euclidean length of up to epsilon."""

import torch
from torch import Tensor

from robust_cusp.threats.region import Region, l2_norm, per_image, unit
from robust_cusp.threats.squares import random_signs, random_window

_NEWTON_STEPS = 8


class L2Ball(Region):
    def distance(self, images: Tensor) -> Tensor:
        return l2_norm(images - self.centre)

    def start(self, generator: torch.Generator) -> Tensor:
        noise = self.direction(torch.empty_like(self.centre).normal_(generator=generator))
        length = self.eps * torch.empty_like(self.eps).uniform_(generator=generator)
        return (self.centre + per_image(length) * noise).clamp(0, 1)

    def direction(self, gradient: Tensor) -> Tensor:
        return unit(self.masked(gradient))

    def project(self, images: Tensor) -> Tensor:
        return self._stretched(self.masked(images - self.centre), most=1.0)

    def extreme(self, gradient: Tensor) -> Tensor:
        return self._stretched(self.direction(gradient), most=1e15)

    def snap(self, images: Tensor) -> Tensor:
        return self._snapped_within(images, power=2)

    def square_start(self, generator: torch.Generator) -> Tensor:
        images = self.centre
        height, width = images.shape[2:]
        side = max(min(height, width) // 5, 1)
        down, across = torch.arange(height, device=images.device)[:, None], torch.arange(width, device=images.device)
        signs, turned = (
            random_signs(images, generator, height // side + 1, width // side + 1)[:, :, down // side, across // side]
            for _ in range(2)
        )
        return self.extreme(signs * _bumps(down % side, across % side, side, turned > 0))

    def square_proposal(self, images: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """Empty one square, and spend its budget, with any that is unused, on a fresh shape in another."""

        def length(values: Tensor) -> Tensor:
            return values.square().sum(dim=(2, 3), keepdim=True).sqrt().clamp_min(1e-12)

        offset = images - self.centre
        (filled, down, across), (emptied, _, _) = (
            random_window(images, side, generator, self.mask),
            random_window(images, side, generator, self.mask),
        )
        filled = self.masked(filled)
        bumps = _bumps(down, across, side, random_signs(images[:, :1], generator, 1, 1) > 0) * filled
        shape = random_signs(images, generator, 1, 1) * bumps / length(bumps) + offset * filled / length(
            offset * filled
        )
        unused = per_image(self.eps.square() - self.distance(images).square()) / images.shape[1]
        budget = (length(offset * (filled | emptied)).square() + unused).clamp_min(0).sqrt()
        moved = offset * ~(filled | emptied) + shape / length(shape) * budget
        return (self.centre + moved).clamp(0, 1)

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


def _bumps(down: Tensor, across: Tensor, side: int, turned: Tensor) -> Tensor:
    """Two peaks of opposite sign that share a square, side by side or, where `turned`, one above the other."""
    along, other = torch.where(turned, down, across) + 0.5, torch.where(turned, across, down) + 0.5
    half = max(side // 2, 1)
    peak = torch.where(along < half, half / 2, (half + side) / 2)
    rings = torch.maximum((along - peak).abs(), (other - side / 2).abs())
    return torch.where(along < half, 1.0, -1.0) * (1 / (rings + 0.5) - 1 / (side / 2 + 1.5))
