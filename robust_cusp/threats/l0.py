"""Up to epsilon pixel positions may change, each with all its channels, to any colour."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from robust_cusp.threats.sparse import PixelRegion, chances, uniform_like

_FORGETTING, _PUSH = 0.25, 2.0


@dataclass(frozen=True, eq=False, kw_only=True)
class L0Ball(PixelRegion):
    most: int
    """No image may change more pixels. Subsets inherit it, since reading it from a GPU is a wait."""

    @classmethod
    def around(cls, centre: Tensor, eps: Tensor | float, **more: Any) -> Self:
        most = int(torch.as_tensor(eps).max()) if len(centre) else 0
        return super().around(centre, eps, most=min(most, centre.shape[2] * centre.shape[3]), **more)

    def distance(self, images: Tensor) -> Tensor:
        return self.changed(images).sum(dim=(1, 2, 3)).to(images.dtype)

    def stepped(self, images: Tensor, trail: Tensor, gradient: Tensor, share: float) -> tuple[Tensor, Tensor]:
        """The trail is never projected, so a pixel that keeps promising a little can oust one that was taken."""
        trail = torch.lerp(trail, self.centre, _FORGETTING * min(share, 2)).add_(
            self.direction(gradient), alpha=_PUSH * share
        )
        return self.project(trail), trail

    def traded(self, images: Tensor, gradient: Tensor, share: float, generator: torch.Generator) -> Tensor:
        changed, (colours, gains) = self.changed(images), self._promises(gradient)
        dropped = (share * self._whole_eps).round().clamp_min(1)
        kept = self._largest(uniform_like(gains, generator) * changed, self._whole_eps - dropped) & changed
        drawn = self._best_set(chances(gains, generator).masked_fill(kept, torch.inf))
        return images.where(kept, colours).where(drawn, self.centre)

    def _best_set(self, gains: Tensor) -> Tensor:
        return self._largest(gains, self._whole_eps)

    def _largest(self, values: Tensor, counts: Tensor) -> Tensor:
        places = values.flatten(1).topk(self.most, dim=1).indices
        wanted = torch.arange(self.most, device=values.device) < counts.view(-1, 1)
        return torch.zeros_like(values, dtype=torch.bool).flatten(1).scatter(1, places, wanted).view_as(values)
