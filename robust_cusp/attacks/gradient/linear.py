"""The best attack on a model's linearisation: exact on a linear model, and a cheap ranking of targets on any other."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from robust_cusp.attacks.goals import is_aimed
from robust_cusp.attacks.objectives import Objective, leads, top_rivals
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region, per_image

_MOST_CELLS = 4096
_MOST_DOUBLINGS, _HALVINGS = 4, 9
_QUERIED_VALUES = 2_000_000
_SLOPE_DRAWS = 12


def promising_rivals(
    view: View, region: Region, labels: Tensor, clean: Tensor, reached: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """`count` classes for each image, from their `clean` leads and the best `reached` so far.

    Among many, half are the closest, and half those whose distance is least for how fast they move (Melamed et al.,
    "MALT Powers Up Adversarial Attacks"). A few random changes show that for all classes, with no backward pass.
    """
    if is_aimed(labels) or reached.shape[1] <= count + _SLOPE_DRAWS // 2:
        return top_rivals(reached, count + _SLOPE_DRAWS // 2)
    speed = torch.zeros_like(clean)
    for _ in range(_SLOPE_DRAWS):
        noise = torch.empty_like(region.centre).normal_(generator=generator)
        speed += (leads(view.logits(region.extreme(noise)), labels) - clean).nan_to_num(0, 0, 0).square()
    nearness = (clean / speed.sqrt().clamp_min(1e-12)).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    return top_rivals(nearness.scatter(1, top_rivals(reached, count // 2), torch.inf), count)


def linear_optima(view: View, region: Region, labels: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
    """Try the point that each rival's gradient promises. Returns the best point, and each rival's lead.

    One forward pass serves all rivals, and only one's gradient is held at a time.
    """

    def work(rows: slice) -> tuple[Tensor, Tensor]:
        batch = region.centre[rows].detach().requires_grad_()
        ahead = _rival_leads(view.climbed(view(batch)), labels[rows], rivals[rows])
        gradients = (view.gradient(lead, batch, keep_graph=True) for lead in ahead.unbind(1))
        return _best_promise(view, gradients, region[rows], labels[rows], rivals[rows])

    with torch.enable_grad():
        points, reached = zip(*view.model.in_batches(region.centre, work, view.draws), strict=True)
    return torch.cat(points), torch.cat(reached)


def estimated_gradients(
    read: Callable[[Tensor], Tensor], region: Region, images: Tensor, cells: int, batch_size: int
) -> Iterator[Tensor]:
    """For each image, the gradient of each column of `read`, (columns, C, H, W), with no backward pass.

    Each pixel is moved up and down, or each cell of pixels if there are more than `cells`.
    """
    channels, height, width = images.shape[1:]
    side = math.ceil(math.sqrt(channels * height * width / cells))
    rows, columns = math.ceil(height / side), math.ceil(width / side)
    numbers = torch.arange(channels * rows * columns, device=images.device).view(channels, rows, columns)
    cell_of = numbers.repeat_interleave(side, 1).repeat_interleave(side, 2)[:, :height, :width]
    # Wide enough to cross the steps of a model that rounds its input.
    steps = (region.local.eps / (1 if region.local.bounds_each_pixel else images[0].numel() ** 0.5)).clamp_min(4 / 255)
    for image, step in zip(images, steps, strict=True):
        up, down, slopes = (image + step).clamp_max(1), (image - step).clamp_min(0), []
        for group in numbers.flatten().split(max(batch_size, _QUERIED_VALUES // image.numel())):
            moved = cell_of == group.view(-1, 1, 1, 1)
            run = ((up - down) * moved).sum(dim=(1, 2, 3)).clamp_min(1e-12)
            slopes.append((read(up.where(moved, image)) - read(down.where(moved, image))) / run[:, None])
        yield torch.cat(slopes).nan_to_num(0, 0, 0).T[:, cell_of]


def estimated_leads(view: View, region: Region, points: Tensor, labels: Tensor, rivals: Tensor) -> Iterator[Tensor]:
    """For each image, the estimated gradient of each rival's lead."""

    def read(row: int, images: Tensor) -> Tensor:
        return leads(view.logits(images), labels[row, None].repeat_interleave(len(images), dim=0))[:, rivals[row]]

    for row, point in enumerate(points.split(1)):
        size = view.model.batch_size(point)
        yield from estimated_gradients(partial(read, row), region[row : row + 1], point, _MOST_CELLS, size)


def estimated_optima(view: View, region: Region, labels: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
    """As `linear_optima`, with no backward pass."""
    found = [
        _best_promise(view, gradients.split(1), region[row : row + 1], labels[row, None], rivals[row, None])
        for row, gradients in enumerate(estimated_leads(view.on_real_values(), region, region.centre, labels, rivals))
    ]
    points, reached = zip(*found, strict=True)
    return torch.cat(points), torch.cat(reached)


def _best_promise(
    view: View, gradients: Iterable[Tensor], region: Region, labels: Tensor, rivals: Tensor
) -> tuple[Tensor, Tensor]:
    best, best_lead, reached = region.centre, torch.full_like(region.eps, -torch.inf), []
    for rival, gradient in zip(rivals.unbind(1), gradients, strict=True):
        point = region.extreme(gradient)
        lead = _rival_leads(view.logits(point), labels, rival[:, None])[:, 0]
        best, best_lead = point.where((lead > best_lead).view(-1, 1, 1, 1), best), best_lead.maximum(lead)
        reached.append(lead)
    return best, torch.stack(reached, dim=1)


def across_the_boundary(objective: Objective, region: Region, point: Tensor) -> Tensor:
    """Go on through `point` to where the lead is 0, and return the best point for the gradient there.

    Whatever a model does to its logits, its gradient at a tie is the boundary's normal. Elsewhere the gradient may
    only lower the confidence.
    """

    def along(doublings: Tensor) -> Tensor:
        return (region.centre + per_image(2**doublings) * (point - region.centre)).clamp(0, 1)

    doublings = torch.full_like(region.eps, _MOST_DOUBLINGS / 2)
    for halving in range(1, _HALVINGS + 1):
        doublings = doublings + torch.where(objective(along(doublings)).value > 0, -1, 1) * _MOST_DOUBLINGS / 2 ** (
            halving + 1
        )
    return region.extreme(objective.with_gradient(along(doublings))[1])


def _rival_leads(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    return leads(logits, labels).gather(1, rivals)
