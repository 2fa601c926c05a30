"""Racing the repairs of a model's gradient against each other, and against the gradient as it is."""

from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.attacks.objectives import cross_entropy, leads
from robust_cusp.models.logits import typical_spread
from robust_cusp.models.model import Model
from robust_cusp.models.networks.network import Network
from robust_cusp.models.views.repairs.causes import Cause
from robust_cusp.models.views.repairs.relative import Relative
from robust_cusp.models.views.repairs.repair import Repair
from robust_cusp.models.views.repairs.replayed import looks_plain, replayed_repairs
from robust_cusp.models.views.view import View
from robust_cusp.runtime.devices import private_randomness, unless_it_fails
from robust_cusp.threats.linf import LinfBall
from robust_cusp.threats.region import unit

_RACED_IMAGES, _COMPARED_IMAGES = 16, 4
_FIRST_RADIUS, _GROWTH, _LAPS = 0.15 / 255, 1.3, 30
# In laps: how much better a bolder view must be to go ahead of a more cautious one, and how far behind one is dropped.
_CLEARLY, _OUT_OF_THE_RUNNING = 0.4, 2.5
_MOST_KEPT = 4
_SAME_DIRECTION, _SAME_VALUES = 0.999, 0.01


def raced(
    plain: View, relatives: list[Relative], images: Tensor, labels: Tensor, in_doubt: bool, has_gradient: bool
) -> list[View]:
    """The views worth attacking through, the best first. If `plain` is `in_doubt`, it has to win outright."""
    rows = torch.linspace(0, len(images) - 1, min(len(images), _RACED_IMAGES)).long()
    views, marks = [], [] if in_doubt else [_marks(plain, images, labels)]
    # A bridge is fitted to one draw of a random model, where its true gradients can be averaged over many.
    bypass = in_doubt or not plain.model.is_random
    for repair in [*_candidates(plain.model, images, bypass), *relatives]:
        with unless_it_fails():
            view = replace(plain, repair=repair, temperature=1.0)
            view = replace(view, spread=typical_spread(view.unaligned().logits(images[rows]))).scale_free()
            plain.model.take_backward_errors()
            own = _marks(view, images, labels)
            works = own[0].any() and not plain.model.take_backward_errors() and causes_of(view, images)
            if works and not any(_alike(own, other) for other in marks):
                views.append(view)
                marks.append(own)
    if not views:
        return [plain]
    laps: list[float] = []

    def run(view: View) -> float:
        return _mean_laps(view, images[rows], labels[rows], min(laps, default=_LAPS) + _OUT_OF_THE_RUNNING)

    for view in views:
        laps.append(run(view))
    if has_gradient:  # last, since it can mostly be given up early
        place = len(views) if in_doubt else 0
        laps.insert(place, run(plain))
        views.insert(place, plain)
    plain.model.take_backward_errors()
    best = next(number for number, own in enumerate(laps) if own <= min(laps) + _CLEARLY)
    others = sorted((own, number) for number, own in enumerate(laps) if number != best)
    kept = [number for own, number in others if own < min(min(laps) + _OUT_OF_THE_RUNNING, _LAPS)]
    return [views[number] for number in (best, *kept)][:_MOST_KEPT] if min(laps) < _LAPS else [plain]


def has_repairs(model: Model, images: Tensor) -> bool:
    return bool(model.relatives or _candidates(model, images, True))


def can_be_replayed(model: Model) -> bool:
    """Our own networks have no need of it."""
    return model.module is model.forward and not isinstance(model.module, Network)


def causes_of(view: View, images: Tensor) -> frozenset[Cause]:
    if view.repair is None:
        return frozenset()
    with torch.enable_grad():
        few = images[: 1 if view.repair.singly else 2].detach().requires_grad_()
        return view.repair.guided(view.model, few, located=True)[1]


def _candidates(model: Model, images: Tensor, bypass: bool) -> list[Repair]:
    with unless_it_fails():
        if can_be_replayed(model) and not looks_plain(model, images, bypass):
            return replayed_repairs(model, images, bypass)
    return []


def _marks(view: View, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Its gradients and leads on a few noisy images, without their scale."""
    images, labels, view = images[:_COMPARED_IMAGES], labels[:_COMPARED_IMAGES], view.unaligned().scale_free()
    with private_randomness(0, images.device):
        images = (images + torch.randn_like(images) / 255).clamp(0, 1)
        gradient = cross_entropy(view, labels).with_gradient(images)[1]
        return unit(gradient), leads(view.logits(images), labels).nan_to_num(0, 0, 0).clamp(-100, 100)


def _alike(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> bool:
    cosines = (first[0] * second[0]).sum(dim=(1, 2, 3))
    return bool((cosines > _SAME_DIRECTION).all()) and torch.allclose(first[1], second[1], atol=_SAME_VALUES)


def _mean_laps(view: View, images: Tensor, labels: Tensor, given_up_at: float) -> float:
    """Epsilon grows with each step until the real model is wrong. So the race is close at any robustness."""
    # With no allowance for a random model's noise, which would hold back only the view that shows that noise.
    objective, total = cross_entropy(replace(view.scale_free(), noise=0.0), labels), 0.0
    count, point, momentum = len(images), images, torch.zeros_like(images)
    for lap in range(_LAPS):
        reading, gradient = objective.with_gradient(point)
        right = ~reading.success
        total += int(right.sum()) / count
        if not right.any() or total >= given_up_at:
            break
        images, objective, momentum = images[right], objective[right], (0.5 * momentum + unit(gradient))[right]
        region = LinfBall.around(images, min(1.0, _FIRST_RADIUS * _GROWTH**lap))
        point = region.project(region.moved(point[right], momentum, region.eps))
    return total
