"""Which poses to try: a coarse grid, a climb from the best, the whole grid, another climb, and some at random."""

from functools import cache

import torch
from torch import Tensor

from robust_cusp.threats.region import Region
from robust_cusp.threats.spatial import Poses

AT_ONCE = 8
_ELITE = 4
# For each effort: the coarse grid's and the whole grid's angles and shifts, and the rounds of a climb.
_EFFORTS = {"quick": ((3, 3), (11, 3), 3), "standard": ((7, 3), (31, 5), 6), "thorough": ((7, 3), (61, 9), 24)}
_RANDOM_ROUNDS = 6
_WIDEST, _NARROWEST = 0.25, 0.03


def _grid(angles: int, shifts: int) -> Tensor:
    """The furthest first."""
    poses = torch.cartesian_prod(*(torch.linspace(-1, 1, count) for count in (angles, shifts, shifts)))
    return poses[poses.norm(dim=1).argsort(descending=True, stable=True)]


@cache
def _schedule(effort: str) -> tuple[Tensor, Tensor, int]:
    """For each round, its poses; and the spread of a climb, 0 for a grid, or infinity. Then where the whole grid
    begins."""
    coarse, whole, climbs = _EFFORTS[effort]
    first, rest = _grid(*coarse), _grid(*whole)
    rest = rest[torch.cdist(rest, first).amin(dim=1) > 0.01]
    climb = torch.logspace(0, 1, climbs, base=_NARROWEST / _WIDEST) * _WIDEST
    poses, spreads = [], []
    for grid, after in ((first, climb), (rest, torch.cat([climb, torch.full((_RANDOM_ROUNDS,), torch.inf)]))):
        rounds = torch.cat([grid, grid[: -len(grid) % AT_ONCE] / 2]).view(-1, AT_ONCE, 3)
        poses += [rounds, torch.zeros(len(after), AT_ONCE, 3)]
        spreads += [torch.zeros(len(rounds)), after]
    return torch.cat(poses), torch.cat(spreads), len(poses[0]) + climbs


class PoseSearch:
    """Each image goes through the rounds at its own pace."""

    def __init__(self, images: int, effort: str, generator: torch.Generator, device: torch.device) -> None:
        poses, spreads, self.first_rounds = _schedule(effort)
        self.poses, self.spreads, self.generator = poses.to(device), spreads.to(device), generator
        self.round = torch.zeros(images, dtype=torch.long, device=device)
        self.elite = torch.zeros(images, _ELITE, 3, device=device)
        self.values = torch.full((images, _ELITE), -torch.inf, device=device)

    @property
    def is_done(self) -> Tensor:
        return self.round >= len(self.spreads)

    @property
    def was_at_random(self) -> Tensor:
        return self.spreads[self.round - 1].isinf()

    def start_again(self, rows: Tensor) -> None:
        self.round[rows], self.values[rows] = 0, -torch.inf

    def proposed(self, rows: Tensor, region: Region) -> tuple[Tensor, Tensor]:
        """`AT_ONCE` poses for each image, and their images, each image's one after another."""
        assert isinstance(region, Poses)
        spread, on_grid = self.spreads[self.round[rows]].view(-1, 1, 1), self.poses[self.round[rows]]
        noise = torch.empty_like(on_grid).uniform_(-1, 1, generator=self.generator)
        climbed = (self.elite[rows].repeat(1, AT_ONCE // _ELITE, 1) + spread * noise).clamp(-1, 1)
        poses = on_grid.where(spread == 0, noise.where(spread.isinf(), climbed))
        each = torch.arange(len(rows), device=rows.device).repeat_interleave(AT_ONCE)
        return poses, region[each].seen_from(poses.flatten(0, 1))

    def learn(self, rows: Tensor, poses: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each image's best of these poses, and its value."""
        values = values.view(-1, AT_ONCE)
        self.values[rows], kept = torch.cat([self.values[rows], values], dim=1).topk(_ELITE, dim=1)
        self.elite[rows] = torch.cat([self.elite[rows], poses], dim=1).gather(1, kept[..., None].expand(-1, -1, 3))
        self.round[rows] += 1
        best = values.max(dim=1)
        return poses[torch.arange(len(rows), device=rows.device), best.indices], best.values


def drawn(region: Region, poses: Tensor) -> Tensor:
    assert isinstance(region, Poses)
    return region.drawn(poses)


def images_at_once(images: Tensor) -> int:
    return max(1, 16_000_000 // (AT_ONCE * images[0].numel()))
