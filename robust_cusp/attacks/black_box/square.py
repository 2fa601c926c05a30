"""Square Attack (Andriushchenko, Croce, Flammarion and Hein): random search that needs no gradient."""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from robust_cusp.attacks.found import Found
from robust_cusp.attacks.objectives import Objective
from robust_cusp.threats.region import Region, per_image

FIRST_AREA = 0.8
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def square(
    objective: Objective,
    region: Region,
    generator: torch.Generator,
    queries: int = 5000,
    start: Tensor | None = None,
    first_query: int = 0,
) -> Found:
    """Change a square of each image, keep the change if the value rises, and stop an image when it succeeds.

    A search from a good `start` should begin with small squares, that is, at a late `first_query`.
    """
    begin, propose = (_stripes, _repaint) if region.norm == "linf" else (_tiles, _move_mass)
    images = begin(region, generator) if start is None else start
    reading = objective(images)
    found = Found.at(images, reading)
    rows = torch.arange(len(images), device=images.device)
    height, width = images.shape[2:]
    for query in range(queries):
        if not (open_ := ~reading.success).all():
            if not open_.any():
                break
            rows, objective, region = rows[open_], objective[open_], region[open_]
        area = FIRST_AREA / 2 ** bisect_left(HALVINGS, first_query + query) * height * width
        side = min(max(round(math.sqrt(area)), 1), height, width)
        proposal = propose(found.images[rows], region, side, generator)
        reading = objective(proposal)
        found.keep_better(proposal, reading, rows)
    return found


def _signs(images: Tensor, generator: torch.Generator, *sides: int) -> Tensor:
    return torch.randint(2, (*images.shape[:2], *sides), generator=generator, device=images.device) * 2.0 - 1


def _window(images: Tensor, side: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """A random square in each image: its mask, and each row's and column's offset from its corner."""
    down, across = (
        torch.arange(size, device=images.device)
        - torch.randint(size - side + 1, (len(images), 1), generator=generator, device=images.device)
        for size in images.shape[2:]
    )
    down, across = down[:, None, :, None], across[:, None, None, :]
    return ((down >= 0) & (down < side)) & ((across >= 0) & (across < side)), down, across


def _stripes(region: Region, generator: torch.Generator) -> Tensor:
    return region.extreme(_signs(region.centre, generator, 1, region.centre.shape[3]))


def _repaint(images: Tensor, region: Region, side: int, generator: torch.Generator) -> Tensor:
    mask, signs = _window(images, side, generator)[0], _signs(images, generator, 1, 1)
    # A square that already has the drawn colour would waste its query, so it gets the opposite one.
    unchanged = ((region.extreme(signs) - images) * mask).abs().amax(dim=(1, 2, 3), keepdim=True) < 1e-7
    return torch.where(mask, region.extreme(torch.where(unchanged, -signs, signs)), images)


def _bumps(down: Tensor, across: Tensor, side: int, turned: Tensor) -> Tensor:
    """Two peaks of opposite sign that share a square, side by side or, where `turned`, one above the other."""
    along, other = torch.where(turned, down, across) + 0.5, torch.where(turned, across, down) + 0.5
    half = max(side // 2, 1)
    peak = torch.where(along < half, half / 2, (half + side) / 2)
    rings = torch.maximum((along - peak).abs(), (other - side / 2).abs())
    return torch.where(along < half, 1.0, -1.0) * (1 / (rings + 0.5) - 1 / (side / 2 + 1.5))


def _tiles(region: Region, generator: torch.Generator) -> Tensor:
    images = region.centre
    height, width = images.shape[2:]
    side = max(min(height, width) // 5, 1)
    down, across = torch.arange(height, device=images.device)[:, None], torch.arange(width, device=images.device)
    signs, turned = (
        _signs(images, generator, height // side + 1, width // side + 1)[:, :, down // side, across // side]
        for _ in range(2)
    )
    return region.extreme(signs * _bumps(down % side, across % side, side, turned > 0))


def _move_mass(images: Tensor, region: Region, side: int, generator: torch.Generator) -> Tensor:
    """Empty one square, and spend its budget, with any that is unused, on a fresh shape in another."""

    def length(values: Tensor) -> Tensor:
        return values.square().sum(dim=(2, 3), keepdim=True).sqrt().clamp_min(1e-12)

    offset = images - region.centre
    (filled, down, across), (emptied, _, _) = _window(images, side, generator), _window(images, side, generator)
    bumps = _bumps(down, across, side, _signs(images[:, :1], generator, 1, 1) > 0) * filled
    shape = _signs(images, generator, 1, 1) * bumps / length(bumps) + offset * filled / length(offset * filled)
    unused = per_image(region.eps.square() - region.distance(images).square()) / images.shape[1]
    budget = (length(offset * (filled | emptied)).square() + unused).clamp_min(0).sqrt()
    moved = offset * ~(filled | emptied) + shape / length(shape) * budget
    return (region.centre + moved).clamp(0, 1)
