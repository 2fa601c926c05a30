"""Finding where in one picture another was taken from: the crop, shift, zoom, flip or turn between them."""

import math
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

# More starts would find more extreme crops, and slow the probe of every model that is raced.
_ZOOMS, _SHIFTS = (0.55, 0.7, 0.85, 1.0, 1.25), (-0.36, -0.18, 0.0, 0.18, 0.36)
_COMPARED_IMAGES, _REFINED_STARTS = 8, 6
_SIDES = (8, 16, 32, 64)
"""The pictures are compared at these sizes in turn. A coarse one forgives a poor start, and a fine one is exact."""
_ROUNDS, _DAMPING = 6, 1e-3
# From this many source pixels for each of the result, it is sampled finer and then shrunk, as resizing does.
_SKIPS_PIXELS, _FINEST = 1.3, 16


def placed(pictures: Tensor, placement: Tensor, size: tuple[int, ...]) -> Tensor:
    """`placement` is an affine map, (2, 3), from places in the result to places in `pictures`, both from -1 to 1."""
    across, down = size[::-1]
    pixels = placement.new_tensor(pictures.shape[2:][::-1])[:, None]
    stride = float((pixels * placement[:, :2] / placement.new_tensor([across, down])).norm(dim=0).max())
    placements = placement.to(pictures.device).expand(len(pictures), -1, -1)
    if stride < _SKIPS_PIXELS:
        return _sampled(pictures, placements, size)
    finer = min(math.ceil(stride), _FINEST)
    return _resized(_sampled(pictures, placements, (finer * down, finer * across)), size)


def best_placement(source: Tensor, target: Tensor) -> Tensor:
    """The best of a grid of starts, each refined by Gauss-Newton steps from coarse to fine."""
    source, target = _in_grey(source), _in_grey(target)
    placements = _starts()
    for side in _SIDES:
        level = _Level(source, target, side)
        if side == _SIDES[0]:
            placements = placements[level.errors(placements).argsort()[:_REFINED_STARTS]]
        for _ in range(_ROUNDS):
            placements = level.refined(placements)
        if side >= max(target.shape[2:]):
            break
    return placements[level.errors(placements).argmin()]


def _starts() -> Tensor:
    flips = [torch.diag(torch.tensor(signs)) for signs in product((1.0, -1.0), repeat=2)]
    turns = torch.stack([*flips, *(flip.flip(0) for flip in flips)])
    turn, zoom, across, down = torch.tensor(list(product(range(len(turns)), _ZOOMS, _SHIFTS, _SHIFTS))).unbind(1)
    return torch.cat([turns[turn.long()] * zoom[:, None, None], torch.stack([across, down], dim=1)[..., None]], dim=2)


class _Level:
    """Both pictures, blurred to one size."""

    def __init__(self, source: Tensor, target: Tensor, side: int) -> None:
        self.source = _resized(source, _at_most(source, 2 * side))
        self.sampled, self.compared = _at_most(target, 2 * side), _at_most(target, side)
        self.wanted = self._pattern(_resized(target, self.sampled))

    def residuals(self, placements: Tensor) -> Tensor:
        """What each leaves of the target, whatever its brightness and contrast."""
        shown = self._pattern(_sampled(self.source.expand(len(placements), -1, -1, -1), placements, self.sampled))
        return self.wanted - shown * (shown * self.wanted).sum(dim=1, keepdim=True)

    def errors(self, placements: Tensor) -> Tensor:
        return self.residuals(placements).square().sum(dim=1)

    def refined(self, placements: Tensor) -> Tensor:
        """After one step, for each placement that it improves."""
        nudge = 0.5 / max(self.sampled)
        nudges = nudge * torch.eye(6).view(6, 2, 3)
        ahead, behind = (self.residuals((placements[:, None] + way * nudges).flatten(0, 1)) for way in (1, -1))
        slopes, residuals = (ahead - behind).unflatten(0, (-1, 6)) / (2 * nudge), self.residuals(placements)
        step = torch.linalg.solve(slopes @ slopes.mT + _DAMPING * torch.eye(6), slopes @ residuals[..., None])
        moved = placements - step.view(-1, 2, 3)
        return moved.where((self.errors(moved) < residuals.square().sum(dim=1))[:, None, None], placements)

    def _pattern(self, pictures: Tensor) -> Tensor:
        values = functional.adaptive_avg_pool2d(pictures, (self.compared[0], self.compared[1])).flatten(1)
        return functional.normalize(values - values.mean(dim=1, keepdim=True), dim=1)


def _in_grey(pictures: Tensor) -> Tensor:
    """As the channels of one picture, so that a batch can hold many placements."""
    return pictures[:_COMPARED_IMAGES].detach().cpu().float().mean(dim=1)[None]


def _at_most(pictures: Tensor, side: int) -> tuple[int, ...]:
    shrink = min(1.0, side / max(pictures.shape[2:]))
    return tuple(math.ceil(shrink * length) for length in pictures.shape[2:])


def _resized(pictures: Tensor, size: tuple[int, ...]) -> Tensor:
    return functional.interpolate(pictures, size, mode="bilinear", antialias=True)


def _sampled(pictures: Tensor, placements: Tensor, size: tuple[int, ...]) -> Tensor:
    grid = functional.affine_grid(placements, [*pictures.shape[:2], *size], align_corners=False)
    return functional.grid_sample(pictures, grid, align_corners=False)
