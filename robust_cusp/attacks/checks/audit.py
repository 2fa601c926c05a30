"""Could the attack work on the images that survived it? Their gradients are tested where they were used."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from robust_cusp.attacks.adaptive.objectives import score_objective
from robust_cusp.attacks.checks.differences import delivered_share, jumps, same_draws, wrong_gradients
from robust_cusp.attacks.goals import true_classes
from robust_cusp.attacks.objectives import Objective, Reading, leads, margin, top_rivals
from robust_cusp.models.output import Output, Score
from robust_cusp.models.views.view import View
from robust_cusp.threats.linf import LinfBall
from robust_cusp.threats.region import Region

_STEP_SHARE = 0.25
"""Of epsilon: the step at which a gradient must still be of use."""
# Shares of the predicted change. Sound networks, even certified ones, bring over half of it on nine images in ten.
_USELESS, _WEAK, _MANY_WEAK = 0.1, 0.4, 0.25
_TELLING_GAIN = 0.25
"""Another search beats the gradient if it adds this share to the margin that the gradient removed."""
_FAR_PAST = 0.5
"""The share of a repaired view's rise that may lie past its own decision boundary."""
_SMALL_IMAGE = 28 * 28
_TESTED_RIVALS = 9
_SOFTNESS = 0.4


def audit(
    view: View, region: Region, labels: Tensor, closest: Tensor, generator: torch.Generator, converged: bool
) -> dict[str, Tensor]:
    """For each self-check, which images fail it. `closest` holds the attack's best points.

    Only a `converged` attack's survivors need a gradient that holds for long steps: those of one step may have
    survived because the step was far too long.
    """
    threat_region, region = region, region.local
    near_clean = torch.lerp(region.centre, region.start(generator), 0.5)
    real, view = view.unaligned(), view.as_differentiated()
    clean_leads, reached = (leads(view.logits(images), labels) for images in (region.centre, closest))
    rivals = top_rivals(clean_leads, _TESTED_RIVALS)
    turn = torch.arange(len(labels), device=labels.device) % rivals.shape[1]
    at_clean = margin(view, labels, rivals.gather(1, turn[:, None])[:, 0])
    at_closest = margin(view, labels, reached.argmax(dim=1))
    wrong = wrong_gradients(at_clean, near_clean, generator) | wrong_gradients(at_closest, closest, generator)
    failures = {"wrong-gradients": wrong, "hidden-classes": hidden_classes(view, region, labels, generator)}
    if converged:
        misled = misleading_steps(at_closest, threat_region, near_clean, closest)
        backwards = leads(view.logits(region.extreme(region.centre - closest)), labels).amax(dim=1)
        failures["misleading-gradients"] = misled | beats_the_gradient(
            view, clean_leads.amax(dim=1), reached.amax(dim=1), backwards
        )
    if view.repair and converged:
        failures["unfaithful-repair"] = _unfaithful(real, region, labels, closest)
    return failures


def misleading_steps(objective: Objective, region: Region, near_clean: Tensor, closest: Tensor) -> Tensor:
    """Where a long step along the gradient brings far less than it predicts, both near the clean image and on the way
    to the attack's best point."""
    # Where the threat sets no step, that of small images would go far past where a sound network is linear.
    shrink = 1 if region.local is region else min(1, (_SMALL_IMAGE / region.centre[0].numel()) ** 0.5)
    region = region.local
    step, inside = _STEP_SHARE * shrink * region.eps, torch.lerp(closest, near_clean, 0.5)
    share = torch.fmax(*(delivered_share(objective, points, region, step, None) for points in (near_clean, inside)))
    return share < (_WEAK if (share < _WEAK).float().mean() > _MANY_WEAK else _USELESS)


def _unfaithful(view: View, region: Region, labels: Tensor, closest: Tensor) -> Tensor:
    """Where the repaired view is broken by far though the real model stands, or its gradient gains nothing on it."""
    objective = margin(view, labels, leads(view.logits(closest), labels).argmax(dim=1))
    clean, reached = objective(region.centre).value, objective(closest).value
    share = delivered_share(objective, region.centre, region, region.eps, None)
    return (reached > _FAR_PAST * (reached - clean).abs()) | (share < _USELESS)


def audit_score(
    view: View, score: Score, region: Region, points: Tensor, generator: torch.Generator
) -> dict[str, Tensor]:
    """For each self-check on a score, which of these wrong but flagged images fail it."""
    objective = score_objective(view, score)
    flat = ~objective.with_gradient(points)[1].flatten(1).any(dim=1)
    wrong = torch.zeros_like(flat)
    if len(rows := (~flat).nonzero()[:, 0]):
        points, region = points[rows], region.local[rows]
        near_clean = torch.lerp(region.centre, region.start(generator), 0.1)
        # A score may well be flat on clean images, or anywhere far below its threshold.
        sloped = objective.with_gradient(near_clean)[1].flatten(1).any(dim=1)
        at_clean = torch.zeros_like(sloped)
        at_clean[sloped] = wrong_gradients(objective, near_clean[sloped], generator)
        rise = (objective(region.centre).value - objective(points).value).abs()
        aside = torch.lerp(points, region.start(generator), 0.05)
        idle = delivered_share(objective, aside, region, _STEP_SHARE * region.eps, rise / 2) < _WEAK
        # An attack ends in a dip of a sound score now and then, so only many idle steps count.
        wrong[rows] = (
            at_clean
            | wrong_gradients(objective, points, generator)
            | leaping(view, score, region, points, generator)
            | (idle & (idle.sum() > max(2, len(idle) / 2)))
        )
    return {"score-without-gradient": flat, "wrong-score-gradient": wrong}


def leaping(view: View, score: Score, region: Region, attacked: Tensor, generator: torch.Generator) -> Tensor:
    """Where the score leaps on the way from the clean image to the attacked one."""
    near_clean = torch.lerp(region.centre, region.local.start(generator), 0.1)
    return jumps(score_objective(view, score), near_clean, attacked)


def beats_the_gradient(view: View, clean: Tensor, by_gradient: Tensor, otherwise: Tensor) -> Tensor:
    """From three leads for each image."""
    return otherwise - by_gradient > _TELLING_GAIN * (by_gradient - clean).abs() + 10 * view.slack


def hidden_classes(view: View, region: Region, labels: Tensor, generator: torch.Generator) -> Tensor:
    """Where a wrong class stands still, or in a tie, though it moves on other images: the model shows only its
    leading classes, and no gradient says how close the others are."""
    wide = LinfBall.around(region.centre, 4 / 255)
    outputs = []
    for _ in range(3):  # among many classes, two can agree by chance
        with same_draws(view):
            outputs.append(view.logits(wide.start(generator)))
    drawn, order = torch.stack(outputs), outputs[0].argsort(dim=1)
    level = (drawn.gather(2, order.expand_as(drawn)).diff(dim=2) == 0).all(dim=0)
    tied = torch.zeros_like(order, dtype=torch.bool).scatter(1, order, pad(level, (1, 0)) | pad(level, (0, 1)))
    hidden = (drawn == drawn[0]).all(dim=0) | (tied & ~tied.all(dim=0))
    if view.model.constant is not None:
        hidden &= ~view.model.constant
    hidden = hidden.scatter(1, true_classes(labels)[:, None], False)
    if not len(rows := hidden.any(dim=1).nonzero()[:, 0]):
        return hidden.any(dim=1)

    def weights(still: Tensor) -> Tensor:
        """1 and -1 in turn, for an even number of them if there are several."""
        place, count = still.cumsum(dim=1), still.sum(dim=1, keepdim=True)
        return torch.where(place % 2 == 1, 1.0, -1.0) * ((place <= count // 2 * 2) | (count == 1))

    # Behind a ReLU, or in float32's rounding, a class stands still too, but the search's soft gradient sees it.
    def total(output: Output, still: Tensor) -> Reading:
        shown = output.ranking.nan_to_num(0, 0, 0).where(still, 0).clamp_min(-1e30)
        # Two that tie differ by nothing if they are masked, whatever a log-softmax then takes from both.
        return Reading((shown * weights(still)).sum(dim=1), still[:, 0])

    objective = Objective(replace(view, softness=_SOFTNESS), total, (hidden[rows],))
    hidden[rows[objective.with_gradient(region.centre[rows])[1].flatten(1).any(dim=1)]] = False
    return hidden.any(dim=1)
