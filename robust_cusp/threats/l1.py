"""The changes to all values may add up to epsilon."""

import torch
from torch import Tensor

from robust_cusp.threats.sparse import SparseRegion, uniform_like

_HALVINGS = 14
# A full step moves the steepest value by this share of epsilon, up to a limit. More would swap the whole change.
_PUSH, _MOST_PUSH = 0.45, 2.0


class L1Ball(SparseRegion):
    def distance(self, images: Tensor) -> Tensor:
        return (images - self.centre).abs().sum(dim=(1, 2, 3))

    def project(self, images: Tensor) -> Tensor:
        """Onto the ball and the pixel box together (Croce and Hein, "Mind the Box"): every change shrinks by the same
        amount, which halving finds."""
        offset = self.masked(images - self.centre)
        size, room, budget = offset.abs().flatten(1), self._room(offset), self._budget

        def shrunk(amount: Tensor) -> Tensor:
            return torch.minimum((size - amount).clamp_min_(0), room)

        low, width = torch.zeros_like(budget), size.amax(dim=1, keepdim=True)
        for _ in range(_HALVINGS):
            width = width / 2
            low = low + width * (shrunk(low + width).sum(dim=1, keepdim=True) > budget)
        # The sum is all but linear between the two, and the mix of them that spends the budget is exactly on it.
        outer, inner = shrunk(low), shrunk(low + width * 1.001)
        most, least = outer.sum(dim=1, keepdim=True), inner.sum(dim=1, keepdim=True)
        kept = torch.lerp(inner, outer, ((budget - least) / (most - least).clamp_min(1e-12)).clamp(0, 1))
        return (self.centre + offset.sign() * kept.view_as(offset)).clamp(0, 1)

    def extreme(self, gradient: Tensor) -> Tensor:
        """The steepest values first, each as far as it can go."""
        gradient = self.masked(gradient)
        order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
        room = self._room(gradient).gather(1, order)
        spent = (self._budget - room.cumsum(dim=1) + room).clamp_min(0).minimum(room)
        change = torch.zeros_like(spent).scatter(1, order, spent).view_as(gradient)
        return (self.centre + gradient.sign() * change).clamp(0, 1)

    def stepped(self, images: Tensor, trail: Tensor, gradient: Tensor, share: float) -> tuple[Tensor, Tensor]:
        """With one projection, since that costs as much as a small network's gradient."""
        push = (_PUSH * self.eps).clamp_max(_MOST_PUSH)
        moved = self.moved(images, gradient, self.eps * push * share)
        return self.project(moved.add_(images - trail, alpha=0.3)), images

    def traded(self, images: Tensor, gradient: Tensor, share: float, generator: torch.Generator) -> Tensor:
        draws = uniform_like(images, generator).where(images != self.centre, 2)
        kept = self.centre.where(draws <= draws.amin(dim=(1, 2, 3), keepdim=True).clamp(share, 1), images)
        freed = (self.eps - self.distance(kept)).clamp_min(0)
        return self.like(kept, freed).extreme(gradient * (uniform_like(images, generator) + 1))

    def snap(self, images: Tensor) -> Tensor:
        return self._snapped_within(images, power=1)

    def _room(self, direction: Tensor) -> Tensor:
        return (torch.where(direction > 0, 1 - self.centre, self.centre) * (direction != 0)).flatten(1)

    @property
    def _budget(self) -> Tensor:
        """Less what storing the changed values in float32 may add."""
        return (self.eps * (1 - 1e-5) - 1e-6).clamp_min(0)[:, None]
