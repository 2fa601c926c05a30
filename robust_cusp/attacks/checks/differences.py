"""Tests of a gradient against what the model does. Each says for which images the two disagree."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from robust_cusp.attacks.objectives import Objective, Reading
from robust_cusp.models.views.view import View
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.threats.region import Region, l2_norm, per_image

_LEVEL = 1 / 255
# A sound gradient needs one step that lies between a ReLU's kinks and above float32's rounding.
# Each goes with how far to step aside first: attacks come to rest on kinks, and flat backgrounds tie in a maximum.
_STEPS = (
    (1e-4, _LEVEL / 2), (1e-5, _LEVEL / 16), (1e-3, _LEVEL), (1e-4, _LEVEL), (1e-5, 4 * _LEVEL), (3e-6, 4 * _LEVEL),
    (_LEVEL, _LEVEL), (4 * _LEVEL, _LEVEL),
)  # fmt: skip
_TOLERANCE = 0.1
_JUMP_SHARE, _HALVINGS = 0.05, 12


def same_draws(view: View) -> AbstractContextManager[None]:
    """Batches of one size meet the same noise in a random model, so it cancels in their difference."""
    return private_randomness(0, view.model.device) if view.model.is_random else nullcontext()


def _value(objective: Objective, images: Tensor) -> Tensor:
    with same_draws(objective.view):
        return objective(images).value


def _sloped(objective: Objective, images: Tensor) -> tuple[Reading, Tensor]:
    with same_draws(objective.view):
        return objective.with_gradient(images)


def _predicted(gradient: Tensor, start: Tensor, end: Tensor) -> Tensor:
    return (gradient * (end - start)).sum(dim=(1, 2, 3))


def _noise(images: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(images).uniform_(-1, 1, generator=generator)


def wrong_gradients(objective: Objective, points: Tensor, generator: torch.Generator) -> Tensor:
    """Where the gradient is zero, or fails to predict small steps in random directions. A step along the gradient
    itself would not show a term that is missing from it."""
    wrong = torch.ones(len(points), dtype=torch.bool, device=points.device)
    for rung, (step, aside) in enumerate(_STEPS):
        if not len(rows := wrong.nonzero()[:, 0]):
            break
        images = points[rows].clamp(step + aside, 1 - step - aside) + aside * _noise(points[rows], generator)
        part, errors = objective[rows], []
        gradient = _sloped(part, images)[1]
        size = gradient.abs().amax(dim=(1, 2, 3))
        for _ in range(4 if rung else 2):
            move = step * _noise(images, generator).sign()
            down, up = images - move, images + move
            errors.append((_value(part, up) - _value(part, down) - _predicted(gradient, down, up)) / size)
        expected = 2 * step * l2_norm(gradient / per_image(size))
        wrong[rows] = ~(torch.stack(errors).square().mean(dim=0).sqrt() < _TOLERANCE * expected)
    return wrong


def delivered_share(
    objective: Objective, points: Tensor, region: Region, step: Tensor, promise: Tensor | None
) -> Tensor:
    """How much of the rise that the gradient predicts a step along it brings; NaN where it predicts none.

    The step is shortened where it would promise more than `promise`.
    """
    reading, gradient = _sloped(objective, points)
    direction = region.direction(gradient)
    if promise is not None:
        step = step.minimum(promise / (gradient * direction).sum(dim=(1, 2, 3)).clamp_min(1e-30))
    moved = (points + per_image(step) * direction).clamp(0, 1)
    predicted = _predicted(gradient, points, moved)
    return ((_value(objective, moved) - reading.value) / predicted).where(predicted > 0, torch.nan)


def jumps(objective: Objective, start: Tensor, end: Tensor) -> Tensor:
    """Where much of the change from `start` to `end` comes in one leap, of which the gradient knows nothing.

    The half of the way that the gradient explains worse is halved again: a curve is soon explained, a leap never. A
    leap where the prediction changes does not count, since many scores depend on the class.
    """

    def read(images: Tensor) -> Tensor:
        reading, gradient = _sloped(objective, images)
        return torch.stack([reading.value, _predicted(gradient, start, end)], dim=1)

    def unexplained(low: Tensor, high: Tensor, width: float) -> Tensor:
        return (high[:, 0] - low[:, 0] - width * (low[:, 1] + high[:, 1]) / 2).abs()

    low, high = read(start), read(end)
    place, tolerance = torch.zeros_like(low[:, 0]), _JUMP_SHARE * (high[:, 0] - low[:, 0]).abs()
    leaps = unexplained(low, high, width := 1.0) > tolerance
    for _ in range(_HALVINGS):
        if not leaps.any():
            return leaps
        width /= 2
        middle = read(torch.lerp(start, end, per_image(place + width)))
        later = unexplained(middle, high, width) > unexplained(low, middle, width)
        low, high, place = middle.where(later[:, None], low), high.where(later[:, None], middle), place + width * later
        leaps &= unexplained(low, high, width) > tolerance
    predictions = []
    for share in (place, place + width):
        with same_draws(objective.view):
            predictions.append(objective.view.logits(torch.lerp(start, end, per_image(share))).argmax(dim=1))
    return leaps & (predictions[0] == predictions[1])
