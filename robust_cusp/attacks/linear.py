"""The best attack on a model's linearisation: exact on a linear model, and a cheap ranking of targets on any other."""

import math

import torch
from torch import Tensor

from robust_cusp.attacks.balls import Ball
from robust_cusp.attacks.search import Search

_MOST_CELLS = 4096
GRADIENT_VALUES = 8_000_000


def lead_gradients(search: Search, images: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    """The gradient of each rival's lead over the true class, (N, rivals, C, H, W), from one forward pass."""

    def work(rows: slice) -> Tensor:
        batch = images[rows].detach().requires_grad_()
        leads = _rival_leads(search.climbed(search(batch)), labels[rows], rivals[rows])
        return torch.stack([search.gradient(lead, batch, keep_graph=True) for lead in leads.unbind(1)], dim=1)

    with torch.enable_grad():
        return torch.cat(search.classifier.in_batches(images, work, search.draws))


def estimated_lead_gradients(search: Search, images: Tensor, labels: Tensor, rivals: Tensor, step: Tensor) -> Tensor:
    """The same without a backward pass: move each pixel (each cell, in a large image) up and down by `step`."""
    channels, height, width = images.shape[1:]
    side = math.ceil(math.sqrt(channels * height * width / _MOST_CELLS))
    rows, columns = math.ceil(height / side), math.ceil(width / side)
    cells = torch.arange(channels * rows * columns, device=images.device).view(channels, rows, columns)
    cell_of = cells.repeat_interleave(side, 1).repeat_interleave(side, 2)[:, :height, :width]
    gradients = []
    for image, label, targets, size in zip(images, labels, rivals, step, strict=True):
        up, down, slopes = (image + size).clamp_max(1), (image - size).clamp_min(0), []
        for group in cells.flatten().split(max(1, GRADIENT_VALUES // 4 // image.numel())):
            moved = cell_of == group.view(-1, 1, 1, 1)
            rise = search.evidence(up.where(moved, image)) - search.evidence(down.where(moved, image))
            run = ((up - down) * moved).sum(dim=(1, 2, 3)).clamp_min(1e-12)
            slopes.append((rise[:, targets] - rise[:, label, None]) / run[:, None])
        gradients.append(torch.cat(slopes).nan_to_num(0, 0, 0).T[:, cell_of])
    return torch.stack(gradients)


def linear_optima(
    search: Search, gradients: Tensor, ball: Ball, labels: Tensor, rivals: Tensor
) -> tuple[Tensor, Tensor]:
    """Try the point that the gradients promise for each rival. Returns the best point, and each rival's lead."""
    best, best_lead, leads = ball.centre, torch.full_like(ball.eps, -torch.inf), []
    for rival, gradient in zip(rivals.unbind(1), gradients.unbind(1), strict=True):
        point = ball.extreme(gradient)
        lead = _rival_leads(search.evidence(point), labels, rival[:, None])[:, 0].nan_to_num(nan=-torch.inf)
        best, best_lead = point.where((lead > best_lead).view(-1, 1, 1, 1), best), best_lead.maximum(lead)
        leads.append(lead)
    return best, torch.stack(leads, dim=1)


def _rival_leads(evidence: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    return evidence.gather(1, rivals) - evidence.gather(1, labels[:, None])
