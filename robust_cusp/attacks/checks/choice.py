"""Choosing the gradient that all attacks follow. A sound one is never replaced: a repair can only add attempts."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from robust_cusp.attacks.checks.audit import hidden_classes, misleading_steps
from robust_cusp.attacks.checks.differences import wrong_gradients
from robust_cusp.attacks.checks.kinds import is_few
from robust_cusp.attacks.checks.race import can_be_replayed, causes_of, raced
from robust_cusp.attacks.checks.symptoms import jumps_at_the_boundary
from robust_cusp.attacks.gradient.annealed import annealed
from robust_cusp.attacks.objectives import cross_entropy, margin
from robust_cusp.models.logits import typical_spread
from robust_cusp.models.model import Model
from robust_cusp.models.views.repairs.branches import Branches, has_saturated_branch, is_mix
from robust_cusp.models.views.repairs.causes import GUESSES
from robust_cusp.models.views.repairs.relative import Relative
from robust_cusp.models.views.repairs.replay import Mends
from robust_cusp.models.views.repairs.replayed import Replayed
from robust_cusp.models.views.repairs.taps import Heads
from robust_cusp.models.views.view import View
from robust_cusp.runtime.devices import unless_it_fails
from robust_cusp.threats.linf import LinfBall
from robust_cusp.threats.region import Region

# More would tell a sound gradient more surely, but the audit after the sweep tests it again on every survivor.
_TESTED_IMAGES, _STEPS = 12, 6
_USUAL_EPS = 4 / 255
"""At which a surrogate's gradient is tested for a search from outside."""


class Choice(NamedTuple):
    exact: View
    contenders: tuple[View, ...] = ()
    runners_up: tuple[View, ...] = ()


def chosen_views(
    plain: View, region: Region, labels: Tensor, generator: torch.Generator, has_gradient: bool, in_doubt: bool
) -> Choice:
    """Once a self-check has put `plain` `in_doubt`, a repair of something that was seen in its pass may take its
    place. A repair that is only a guess may do so only if `plain` also fails the direct tests."""
    inner = [(kind, _choice_for(relative, region, labels, generator)) for kind, relative in plain.model.relatives]
    relatives = [Relative(choice.exact.unaligned(), kind) for kind, choice in inner]
    ranked = raced(plain, relatives, region.centre, labels, in_doubt, has_gradient)
    winner, repaired = ranked[0], [view for view in ranked if view is not plain]
    exact = winner = _faithful(winner, repaired, region.centre, labels, generator)
    if has_gradient and winner is not plain:
        entitled = next((view for view in ranked if not _is_guess(view, region.centre)), plain) if in_doubt else plain
        if entitled is not winner and _is_sound(plain.scale_free(), region, labels, generator):
            exact = entitled

    contenders = []
    if exact is plain and winner is not plain:
        contenders.append(winner)
    elif exact is not plain and has_gradient:
        contenders.append(plain.scale_free())
    for relative, (_, choice) in zip(relatives, inner, strict=True):
        if exact.repair is relative:
            contenders += [_through(exact, relative, view) for view in choice.contenders]
    runners_up = (view for view in repaired if all(view is not taken for taken in (exact, *contenders)))
    return Choice(exact, tuple(contenders), tuple(runners_up))


def view_of(relative: Model, images: Tensor, labels: Tensor) -> View:
    """With its own gradient repaired, if need be."""
    generator = torch.Generator(images.device).manual_seed(0)
    return _choice_for(relative, LinfBall.around(images, _USUAL_EPS), labels, generator).exact.unaligned()


def view_of_branches(view: View, images: Tensor) -> View | None:
    """For a model that mixes several answers, of which one is saturated. It has the repairs of `view`."""
    model, repair = view.model, view.repair
    if isinstance(repair, Relative):
        inner = view_of_branches(repair.view, images)
        return inner and _through(view, repair, inner)
    mends, singly = (repair.mends, repair.singly) if isinstance(repair, Replayed) else (Mends(), model.one_at_a_time)
    images = images[:_TESTED_IMAGES]
    with unless_it_fails():
        if can_be_replayed(model) and is_mix(model, images[:1]) and has_saturated_branch(model, images, mends, singly):
            branched = replace(view, repair=Replayed(Branches(), mends, singly=singly), temperature=1.0)
            return replace(branched, spread=typical_spread(branched.unaligned().logits(images))).scale_free()
    return None


def reads_one_branch(view: View) -> bool:
    repair = view.repair
    return isinstance(repair, Replayed) and isinstance(repair.tap, Heads) and repair.tap.chosen != slice(None)


def _choice_for(relative: Model, region: Region, labels: Tensor, generator: torch.Generator) -> Choice:
    view = View(relative, spread=typical_spread(View(relative).logits(region.centre))).scale_free()
    has_gradient = bool(cross_entropy(view, labels).with_gradient(region.centre)[1].any())
    return chosen_views(view, region, labels, generator, has_gradient, in_doubt=False)


def _through(view: View, relative: Relative, inner: View) -> View:
    """`view`, with another view of the relative from which it takes its gradient."""
    return replace(view, repair=replace(relative, view=inner.unaligned()), spread=inner.spread).scale_free()


def _faithful(winner: View, repaired: list[View], images: Tensor, labels: Tensor, generator: torch.Generator) -> View:
    """A repair that makes up its own values gives way to one that keeps the model's, if its own are too far off."""
    if not (winner.repair and winner.repair.smooth):
        return winner
    on_real_values = next((view for view in repaired if view.repair and not view.repair.smooth), None)
    few = slice(_TESTED_IMAGES)
    if on_real_values and jumps_at_the_boundary(winner, images[few], labels[few], generator):
        return on_real_values
    return winner


def _is_guess(view: View, images: Tensor) -> bool:
    return any(cause.kind in GUESSES for cause in causes_of(view, images))


def _is_sound(view: View, region: Region, labels: Tensor, generator: torch.Generator) -> bool:
    """On all but a few images the gradient predicts long steps and short ones, and the output hides nothing."""
    rows = torch.linspace(0, len(labels) - 1, min(len(labels), _TESTED_IMAGES), device=labels.device).long()
    region, labels = region[rows], labels[rows]
    objective = margin(view, labels)
    near_clean = torch.lerp(region.centre, region.local.start(generator), 0.5)
    found = annealed(cross_entropy(view, labels), near_clean, region.local, _STEPS)
    # Where an image breaks, epsilon may be far larger than any step that a gradient can predict.
    if len(left := (~found.success & (region.eps > 0)).nonzero()[:, 0]):
        misled = misleading_steps(objective[left], region[left], near_clean[left], found.images[left])
        if not is_few(int(misled.sum()), len(labels)):
            return False
    if jumps_at_the_boundary(view, region.centre, labels, generator):
        return False
    if not is_few(int(hidden_classes(view, region.local, labels, generator).sum()), len(labels)):
        return False
    return is_few(int(wrong_gradients(objective, near_clean, generator).sum()), len(labels))
