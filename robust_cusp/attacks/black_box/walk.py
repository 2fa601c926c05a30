"""A walk along the decision boundary, for labels and for scores, under any threat.

Each image has a direction, and a radius at which the model turns wrong along it. Noisy copies of that point tell both
where the boundary's normal lies and whether the radius is too large or too small, so no query goes on a line search.
There scores are also at their most telling, however they are rounded or cut to the top classes.
"""

import math

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.oracle import Oracle
from robust_cusp.attacks.black_box.spectrum import Spectrum
from robust_cusp.threats.region import Region, per_image

PROBES, HALVINGS = 16, 6
_NOISE = 0.4
"""As a share of the change to the image."""
_OVERSHOOT = 1.7
"""Before the projection, so that the pixels of which we are surest use their whole budget."""
_SMALLEST_STRIDE, _FIRST_STRIDE, _LARGEST_STRIDE = 0.025, 0.2, 0.5
_SEARCHED_RATIO, _QUERIES_PER_VALUE = 200, 4


def _size(values: Tensor) -> Tensor:
    return values.square().mean(dim=(1, 2, 3), keepdim=True).sqrt().clamp_min(1e-12)


class Walk:
    def __init__(self, oracle: Oracle, region: Region, labels: Tensor, generator: torch.Generator) -> None:
        self.oracle, self.region, self.labels, self.generator = oracle, region, labels, generator
        self.spectrum, self.direction = Spectrum(region.centre), torch.zeros_like(region.centre)
        self.widest = region.distance(region.within_mask((region.centre < 0.5).float())).clamp_min(1e-6)
        self.radius = torch.full_like(self.widest, torch.inf)
        """Infinite until a wrong answer has been seen."""
        self.stride = torch.full_like(self.widest, _FIRST_STRIDE)
        self.rounds, self.last_excess = torch.zeros_like(self.widest), torch.zeros_like(self.widest)

    @property
    def patience(self) -> int:
        """The queries after which a walk gains little more."""
        return _QUERIES_PER_VALUE * max(self.direction[0].numel(), 10 * PROBES)

    @property
    def converged(self) -> Tensor:
        return PROBES * self.rounds >= self.patience

    def forget(self, rows: Tensor) -> None:
        self.radius[rows], self.stride[rows], self.rounds[rows] = torch.inf, _FIRST_STRIDE, 0

    def point(self, rows: Tensor, radius: Tensor, direction: Tensor | None = None) -> Tensor:
        direction = self.region.masked(self.direction[rows] if direction is None else direction)
        region = self.region.like(self.region.centre[rows], radius)
        furthest = _size(region.extreme(direction) - region.centre)
        return region.project(torch.addcmul(region.centre, direction, _OVERSHOOT * furthest / _size(direction)))

    def consider(self, rows: Tensor, direction: Tensor, trust: float) -> None:
        """Start from this direction where it meets the boundary sooner. `trust` is its weight, against 1 for a round.

        It takes one query for each image, and `HALVINGS` more where it is the better.
        """
        high = self.radius[rows].minimum(self.widest[rows])
        if (wrong := self.oracle.leads(self.point(rows, high, direction), self.labels[rows]) > 0).any():
            rows, direction, high = rows[wrong], direction[wrong], high[wrong]
            span = torch.where(self.radius[rows].isfinite(), math.log(8), math.log(_SEARCHED_RATIO))
            for halving in range(1, HALVINGS + 1):
                middle = high * (-span / 2**halving).exp()
                high = middle.where(self.oracle.leads(self.point(rows, middle, direction), self.labels[rows]) > 0, high)
            self.direction[rows], self.radius[rows] = trust * direction / _size(direction), high

    def step(self, rows: Tensor) -> None:
        """It takes `PROBES` queries for each image."""
        point = self.point(rows, self.radius[rows])
        noise, parts = self.spectrum.noise(PROBES * self.rounds[rows], PROBES, self.generator)
        noise = self.region.masked(noise)
        probes = torch.addcmul(point[:, None], noise, _NOISE * _size(point - self.region.centre[rows])[:, None])
        lead = self.oracle.leads(probes.clamp_(0, 1).flatten(0, 1), self.labels[rows].repeat_interleave(PROBES, dim=0))
        lead = lead.view(-1, PROBES)
        # Ranks, which labels have too, and which no scale or outlier in the scores upsets.
        weights = (lead[:, :, None] - lead[:, None]).sign().mean(dim=2) * 2 / math.sqrt(PROBES)
        self.rounds[rows] += 1
        kept = per_image((self.rounds[rows] / (self.rounds[rows] + 1)).sqrt()) ** per_image(weights.any(dim=1))
        self.direction[rows] = kept * self.direction[rows] + (weights[:, None] @ noise.flatten(2)).view_as(point)
        self.spectrum.learn(rows, parts, weights)

        excess = 2 * (lead > 0).float().mean(dim=1) - 1
        trend = excess * self.last_excess[rows]
        change = torch.where((excess.abs() == 1) & (trend > 0), 1.5, torch.where(trend < 0, 0.8, 1.0))
        self.stride[rows] = (self.stride[rows] * change).clamp(_SMALLEST_STRIDE, _LARGEST_STRIDE)
        self.radius[rows] = (self.radius[rows] * (-self.stride[rows] * excess).exp()).minimum(self.widest[rows])
        self.last_excess[rows] = excess
