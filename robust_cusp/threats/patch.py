"""One square, with a side of up to epsilon pixels, may hold anything, and lie anywhere within the image."""

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.threats.region import per_image
from robust_cusp.threats.sparse import PixelRegion, chances, uniform_like

_MOVED_SHARE = 0.3
"""Of a random search's proposals. The others repaint a part."""


class Patch(PixelRegion):
    def distance(self, images: Tensor) -> Tensor:
        def extent(along: Tensor) -> Tensor:
            return ((along.cumsum(dim=1) > 0) & (along.flip(1).cumsum(dim=1).flip(1) > 0)).sum(dim=1)

        changed = self.changed(images)[:, 0]
        return extent(changed.any(dim=2)).maximum(extent(changed.any(dim=1))).to(images.dtype)

    def moved(self, images: Tensor, gradient: Tensor, length: Tensor) -> Tensor:
        """Within the square that it has. Where its change leaves that some play, the gradient decides."""
        window = self._window(self._corner(self._holding(images, self._promises(gradient)[1])))
        return images + self.masked(gradient.sign()) * window * per_image(length / self.eps.clamp_min(1e-12) / 2)

    def traded(self, images: Tensor, gradient: Tensor, share: float, generator: torch.Generator) -> Tensor:
        """From a share of 1, at a new place; below that, shifted with its contents, the further the larger."""
        colours, gains = self._promises(gradient)
        if share >= 1:
            return colours.where(self._window(self._corner(chances(self._sums(gains), generator))), self.centre)
        corner = self._corner(self._sums(self.changed(images).float()))
        reach = (share * self._whole_eps.view(-1, 1)).clamp_min(1)
        return self._shifted(images, corner, reach, colours, generator)

    def square_proposal(self, images: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """As Patch-RS (Croce et al.), on Square's schedule."""
        share, sides = side / min(images.shape[2:]), self._whole_eps.view(-1, 1)
        corner = self._corner(self._sums(self.changed(images).float()))
        colour = uniform_like(images[:, :, :1, :1], generator).round().expand_as(images)
        reach = torch.where(self._draws(generator, 1) < 0.5, float(max(images.shape[2:]) * share), 1.0).clamp_min(1)
        moved = self._shifted(images, corner, reach, images, generator, with_contents=True)
        inner = (sides * share * self._draws(generator, 1) * 2).round().long().clamp_min(1).minimum(sides)
        part = self._window(corner + (self._draws(generator, 2) * (sides - inner + 1)).long(), per_image(inner))
        # A part that already has the drawn colour would waste its query.
        is_same = ((colour == images) | ~part).flatten(1).all(dim=1)
        painted = torch.where(per_image(is_same), 1 - colour, colour).where(part, images)
        return self.within_mask(moved.where(per_image(self._draws(generator, 1) < _MOVED_SHARE), painted))

    def _shifted(
        self,
        images: Tensor,
        corner: Tensor,
        reach: Tensor,
        fresh: Tensor,
        generator: torch.Generator,
        with_contents: bool = False,
    ) -> Tensor:
        """Its square moves by up to `reach`. The contents move along, or else stay, with `fresh` ones beside them."""
        last = torch.tensor(images.shape[2:], device=images.device) - self._whole_eps.view(-1, 1)
        new = (corner + ((2 * self._draws(generator, 2) - 1) * (reach + 0.5)).round().long()).clamp_min(0).minimum(last)
        contents = images.where(self._window(corner), fresh)
        for axis in (2, 3) if with_contents else ():
            places = torch.arange(size := images.shape[axis], device=images.device) + (corner - new)[:, axis - 2, None]
            places = places.clamp(0, size - 1)[:, None].unsqueeze(5 - axis)
            contents = contents.gather(axis, places.expand_as(images))
        return contents.where(self._window(new), self.centre)

    def _draws(self, generator: torch.Generator, each: int) -> Tensor:
        return torch.rand(len(self), each, generator=generator, device=self.eps.device)

    def _best_set(self, gains: Tensor) -> Tensor:
        return self._window(self._corner(self._sums(gains)))

    def _holding(self, images: Tensor, gains: Tensor) -> Tensor:
        held = self._sums(self.changed(images).float())
        return self._sums(gains).where(held == held.amax(dim=(1, 2, 3), keepdim=True), -torch.inf)

    def _sums(self, values: Tensor) -> Tensor:
        """Over the square at each top left corner; -inf where it would not fit."""
        fits = torch.ones_like(values, dtype=torch.bool)
        for axis in (2, 3):
            size = values.shape[axis]
            totals = functional.pad(values.cumsum(dim=axis), (1, 0) if axis == 3 else (0, 0, 1, 0))
            ends = torch.arange(size, device=values.device).view(-1, *[1] * (3 - axis)) + self._whole_eps
            values = totals.gather(axis, ends.clamp_max(size).expand_as(values)) - totals.narrow(axis, 0, size)
            fits = fits & (ends <= size)
        return values.where(fits, -torch.inf)

    @staticmethod
    def _corner(sums: Tensor) -> Tensor:
        best = sums.flatten(1).argmax(dim=1)
        return torch.stack([best // sums.shape[3], best % sums.shape[3]], dim=1)

    def _window(self, corner: Tensor, sides: Tensor | None = None) -> Tensor:
        sides, (height, width) = self._whole_eps if sides is None else sides, self.centre.shape[2:]
        down = torch.arange(height, device=corner.device)[:, None] - per_image(corner[:, 0].contiguous())
        across = torch.arange(width, device=corner.device) - per_image(corner[:, 1].contiguous())
        return ((down >= 0) & (down < sides)) & ((across >= 0) & (across < sides))
