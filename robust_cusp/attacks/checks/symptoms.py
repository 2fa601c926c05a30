"""Signs of masked gradients that show on a few images. Never sought on a fast copy, whose rounding hides them."""

from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.checks.differences import same_draws
from robust_cusp.attacks.checks.kinds import Check, is_notable
from robust_cusp.attacks.checks.observations import Observations
from robust_cusp.attacks.gradient.apgd import apgd
from robust_cusp.attacks.gradient.one_step import one_step
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import cross_entropy, leads, margin
from robust_cusp.models.views.view import View
from robust_cusp.threats.linf import LinfBall
from robust_cusp.threats.region import Region, per_image

_CROSSINGS, _HALVINGS = 12, 18
# As a share of the typical margin.
_LARGEST_JUMP, _LARGEST_GAP = 0.03, 0.2
_HALF_LEVEL = 0.5 / 255
_SURER = 3


def one_against_many(
    view: View, region: Region, labels: Tensor, generator: torch.Generator, observed: Observations
) -> tuple[Tensor, ...]:
    """From Athalye, Carlini and Wagner, "Obfuscated Gradients". Returns the attacked images."""
    judge, objective = Judge(view.model), cross_entropy(view, labels)
    one = judge(one_step(objective.with_gradient(region.centre)[1], region), region, labels)
    many = judge(apgd(objective, region.start(generator), region, 20, stop_early=True).images, region, labels)
    by_one, by_many = int(one.wrong.sum()), int(many.wrong.sum())
    if observed.has_gradient:
        seen = f"One step broke {by_one} probed images, but 20 only {by_many}."
        observed.add(Check("one-step-wins", seen, cured=True) if by_one >= by_many + 2 else Check("one-step-wins"))
    if (left := ~many.wrong).any():
        found, won = square(margin(view, labels)[left], region[left], generator, queries=100), torch.zeros_like(left)
        won[left] = judge(found.images, region[left], labels[left]).wrong
        if (more := int(won.sum())) >= 2:
            seen = f"Random search broke {more} probed images that 20 gradient steps had not."
            observed.add(Check("gradient-free-wins", seen, cured=True), won)
        elif observed.has_gradient:
            observed.add(Check("gradient-free-wins"))
    return one.images, many.images


def unlimited_attack(
    view: View, images: Tensor, labels: Tensor, generator: torch.Generator, observed: Observations
) -> None:
    """With every pixel free, an attack must succeed, and on its way the margin must pass through zero."""
    attacked, wrong = _without_limit(view, images, labels, generator)
    seen = f"{int((~wrong).sum())} probed image(s) withstood a gradient attack with no limit."
    survivors = observed.add(Check("unbounded-survivors", None if wrong.all() else seen), ~wrong)
    observed.masked |= survivors.is_widespread
    if continuity := _crossed(view, images[wrong], attacked[wrong], labels[wrong], generator):
        observed.add(continuity)
        observed.masked |= continuity.in_doubt and continuity.id == "output-jumps"


def jumps_at_the_boundary(view: View, images: Tensor, labels: Tensor, generator: torch.Generator) -> bool:
    attacked, wrong = _without_limit(view, images, labels, generator)
    continuity = _crossed(view, images[wrong], attacked[wrong], labels[wrong], generator)
    return continuity is not None and continuity.in_doubt


def _without_limit(view: View, images: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The attacked images, and which of them are wrong."""
    everything = LinfBall.around(images, 1.0)
    judge = Judge(view.model)
    found = apgd(cross_entropy(view.scale_free(), labels), images, everything, 100, stop_early=True)
    judgement = judge(found.images, everything, labels)
    if (left := ~judgement.wrong).any():
        # A random model may have been wrong only by the luck of its draws, so this goes further past the boundary.
        objective, region = margin(replace(view, noise=_SURER * view.noise), labels)[left], everything[left]
        again = apgd(objective, region.start(generator), region, 50, stop_early=True)
        judgement[left] = judge(again.images, region, labels[left])
    return judgement.images, judgement.wrong


def _crossed(view: View, clean: Tensor, wrong: Tensor, labels: Tensor, generator: torch.Generator) -> Check | None:
    """None if there is no boundary to cross."""
    if not len(clean):
        return None
    # Off the 8-bit grid, or a model that rounds its pixels would move them all at once.
    start = LinfBall.around(clean[:_CROSSINGS].clamp(_HALF_LEVEL, 1 - _HALF_LEVEL), _HALF_LEVEL).start(generator)
    return _continuity(view.unaligned(), start, wrong[:_CROSSINGS], labels[:_CROSSINGS])


def _continuity(view: View, right: Tensor, wrong: Tensor, labels: Tensor) -> Check | None:
    """Close in on the decision boundary from both sides. An output that is still far from a tie there does not say how
    near a decision is."""

    def read(images: Tensor) -> tuple[Tensor, Tensor]:
        def work(rows: slice) -> tuple[Tensor, Tensor]:
            output = view(images[rows])
            lead = leads(view.climbed(output), labels[rows]).amax(dim=1)
            return lead.where(output.has_answer, torch.nan), output.prediction == labels[rows]

        with same_draws(view), torch.no_grad():
            lead, is_right = zip(*view.model.in_batches(images, work, view.draws), strict=True)
        return torch.cat(lead), torch.cat(is_right)

    (clean, was_right), (beyond, _) = read(right), read(wrong)
    if not was_right.any():
        return None
    before, tolerance = clean, _LARGEST_JUMP * clean.abs().nan_to_num(0, 0, 0).median()
    for _ in range(_HALVINGS):
        # A lead that is NaN compares as False: having no answer is another check's matter.
        if not (leaps := was_right & (before.abs() + beyond.abs() > tolerance)).any():
            return Check("output-jumps")
        middle = (right + wrong) / 2
        lead, is_right = read(middle)
        right, wrong = middle.where(per_image(is_right), right), wrong.where(per_image(is_right), middle)
        before, beyond = lead.where(is_right, before), beyond.where(is_right, lead)
    if view.repair:
        gap = float((before.abs() + beyond.abs())[was_right].nanmedian() / 2 / clean.abs().nanmedian())
        seen = f"Where the model's answer changes, the repaired view is still {gap:.0%} of a typical margin from a tie."
        return Check("unfaithful-repair", seen if gap > _LARGEST_GAP else None)
    count = int(leaps.sum())
    seen = f"On {count} of {len(labels)} probed images the output leaps where the answer changes, with no tie between."
    return Check("output-jumps", seen if is_notable(count, len(labels)) else None)


def label_only(view: View, images: Tensor) -> Check:
    """Whatever its values, such an output stays exactly as it is while the image changes and the answer does not."""
    before, after = map(view.unaligned().logits, (images, torch.lerp(images, 1 - images.flip(2), 0.05)))
    still = int((before == after).all(dim=1).sum())
    seen = f"The output stayed exactly the same when {still} of {len(images)} probed images were changed, as labels do."
    return Check("label-only", seen if still > (before.argmax(dim=1) == after.argmax(dim=1)).sum() / 2 else None)
