"""Objectives and steps for an attacker who must be wrong and also stay under a detector's alarm."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.detector import Detector, unsquashed
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.objectives import Objective, Reading, leads
from robust_cusp.models.output import Output, Score
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region, per_image, unit


def score_objective(view: View, score: Score) -> Objective:
    """Climbs as the score falls, and never succeeds."""
    slope = unsquashed(score)
    return Objective(
        view, lambda output: Reading(value := -slope(output), torch.zeros_like(value, dtype=torch.bool)), ()
    )


def evasion_value(lead: Tensor, score: Tensor, threshold: Tensor, floor: Tensor, slack: float) -> Tensor:
    """At most 0 while the prediction is right, up to 1 while it is wrong but flagged, and above 1 once unflagged."""
    below = ((threshold - score.nan_to_num(nan=-torch.inf)) / (threshold - floor).clamp_min(1e-30)).nan_to_num(0)
    distance = 1 + below.abs().clamp_max(1e30).log1p()
    return torch.where(lead > slack, torch.where(below >= 0, distance, 1 / distance), (lead - slack))


def _parts(
    view: View, detector: Detector, guide: Score, output: Output, *columns: Tensor
) -> tuple[Reading, Tensor, Tensor]:
    """The reading, the target's lead over the true class, and minus the score that it would have as the target."""
    labels, targets, threshold, floor = columns
    ahead = leads(view.climbed(output), labels)
    with torch.no_grad():
        lead, score = ahead.amax(dim=1), detector.score(output)
        reading = Reading(
            evasion_value(lead, score, threshold, floor, view.slack), (lead > view.slack) & (score <= floor)
        )
    if not ahead.requires_grad:
        return reading, lead, lead
    return reading, ahead.gather(1, targets[:, None])[:, 0], -guide(replace(output, assumed=targets))


def selective(view: View, detector: Detector, labels: Tensor, targets: Tensor) -> Objective:
    """Follow the target's lead until the image is wrong, then the score (Bryniarski et al., "Evading Adversarial
    Example Detection Defenses with Orthogonal Projected Gradient Descent")."""

    def loss(output: Output, *columns: Tensor) -> Reading:
        reading, lead, minus_score = _parts(view, detector, detector.guide, output, *columns)
        return _following(reading, torch.where(lead > view.slack, minus_score, lead))

    return Objective(view, loss, (labels, targets, detector.threshold, detector.floor))


def likeness(output: Output) -> Tensor:
    """The deepest view of an image that is known to us, and that a detector is likely to read."""
    return (output.ranking if output.features is None else output.features).flatten(1)


def imitating(view: View, detector: Detector, labels: Tensor, targets: Tensor, wanted: Tensor) -> Objective:
    """Make the `likeness` that of a clean image, whatever the detector does with it (Sabour et al., "Adversarial
    Manipulation of Deep Representations"). This goes where the score's own gradient leads into a local minimum."""

    def loss(output: Output, wanted: Tensor, *columns: Tensor) -> Reading:
        reading = _parts(view, detector, detector.guide, output, *columns)[0]
        return _following(reading, -(likeness(output) - wanted).square().sum(dim=1))

    return Objective(view, loss, (wanted, labels, targets, detector.threshold, detector.floor))


def _following(reading: Reading, goal: Tensor) -> Reading:
    """The reading's value still ranks the points, but its gradient is that of the goal."""
    goal = goal.nan_to_num(0, 0, 0)
    return Reading(reading.value + (goal - goal.detach()), reading.success)


def blended(
    objective: Objective, detector: Detector, start: Tensor, region: Region, steps: int, estimate: Tensor | None = None
) -> Found:
    """For goals that pull against each other, where selective steps undo one another.

    Each step mixes the two unit gradients. An image's mix leans toward the lead while it is right and toward the score
    while it is wrong, and so settles on the mix that slides along the decision boundary.
    `estimate` stands in for the score's gradient if it has none.
    """
    view = objective.view
    found = Found.at(start, objective(start))
    images, lean = start, torch.zeros_like(region.eps)

    def work(rows: slice) -> tuple[Tensor, ...]:
        batch = images[rows].detach().requires_grad_()
        reading, lead, minus_score = _parts(view, detector, detector.slope, view(batch), *objective[rows].columns)
        toward_lead = view.gradient(lead, batch, keep_graph=True)
        down_the_score = view.gradient(minus_score, batch) if estimate is None else -estimate[rows]
        return *reading, lead.detach(), unit(toward_lead), unit(down_the_score)

    for taken in range(steps):
        with torch.enable_grad():
            batches = view.model.in_batches(images, work, view.draws)
        value, success, lead, toward_lead, down_the_score = (torch.cat(parts) for parts in zip(*batches, strict=True))
        found.keep_better(images, Reading(value.nan_to_num(nan=-torch.inf), success))
        cooling = ((1 + math.cos(math.pi * taken / steps)) / 2) ** 2
        lean = (lean + torch.where(lead > view.slack, -1, 1) * (0.05 + 0.6 * cooling)).clamp(-4, 4)
        mix = torch.lerp(down_the_score, toward_lead, per_image(lean.sigmoid()))
        images = region.project(region.moved(images, mix, region.eps * cooling))
    found.keep_better(images, objective(images))
    return found
