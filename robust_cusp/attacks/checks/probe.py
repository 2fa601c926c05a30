"""The evaluation checks itself on a few images before it starts, and adapts the search to what it finds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from robust_cusp.attacks.adaptive.objectives import score_objective
from robust_cusp.attacks.checks.choice import chosen_views, reads_one_branch, view_of_branches
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.checks.differences import wrong_gradients
from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.attacks.checks.observations import Observations
from robust_cusp.attacks.checks.race import causes_of, has_repairs
from robust_cusp.attacks.checks.score_repair import repaired_score
from robust_cusp.attacks.checks.symptoms import label_only, one_against_many, unlimited_attack
from robust_cusp.attacks.gradient.pgd import pgd
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import Objective, cross_entropy, leads, margin
from robust_cusp.errors import first_line
from robust_cusp.models.logits import typical_spread
from robust_cusp.models.model import Model
from robust_cusp.models.output import Score
from robust_cusp.models.views.backward import WAYS
from robust_cusp.models.views.fast_copy import fast_copies
from robust_cusp.models.views.repairs.causes import BRIDGES, STEPS, Cause, in_words
from robust_cusp.models.views.view import View
from robust_cusp.runtime.devices import is_device_fault
from robust_cusp.threats.region import Region, unit
from robust_cusp.threats.registry import Threat

PROBED_IMAGES, SEARCH_DRAWS = 32, 8
# Below these log-odds float32 rounds the true class's probability to 1.
_SATURATED = -16.6
_SOUND_SPREADS = (0.05, 50.0)
# Averaging cures randomness if two averaged gradients are this alike, and few single draws leave the majority.
_LEAST_COSINE, _MOST_DISSENT = 0.9, 0.05
# A smaller network spends its time between layers, where a fast copy gains nothing.
_WORTH_A_COPY = 200_000
_COPY_STRENGTH = 0.97
# As a share of the spread. A larger error in the loss makes a search keep the wrong point as its best.
_COPY_ERROR = 0.02
_NUDGED_OVER_STEPS = Check(
    "zero-gradients",
    "The model moves in steps, and under this threat a nudge over a step gains more than a gradient shows.",
)
_FEW = 8
"""Images for the checks on what all images share: a clamp, or an error in the backward pass."""


def diagnose(
    model: Model,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    epsilons: Sequence[float],
    generator: torch.Generator,
    scores: Mapping[str, Score],
    many_steps: bool,
    in_doubt: bool = False,
) -> Diagnosis:
    """`images` are a few that the model gets right, or any few if it gets none right. A fast copy is only sought for
    `many_steps`. The model's own gradient is `in_doubt` if it has already failed a check.
    """
    radii = torch.tensor([eps for eps in epsilons if eps > 0] or [0.0], device=images.device)
    region = threat.around(images, radii[torch.linspace(0, len(radii) - 1, len(images)).round().long()])
    plain = _checked(View(model), images, labels, observed := Observations.of(images))
    in_doubt |= any(check.in_doubt or check.escalates for check in observed.checks)
    view, contenders, runners_up = chosen_views(plain, region, labels, generator, observed.has_gradient, in_doubt)
    if causes := causes_of(view, images):  # what was seen of the gradient that it replaces no longer holds
        view = _checked(replace(view, temperature=1.0), images, labels, observed := Observations.of(images))
        observed.checks += _repair_checks(view, causes, threat.around(images, 0.0), labels, generator)
    elif contenders and _can_be_nudged(region) and _has_steps(causes_of(contenders[0], images)):
        observed.checks.append(_NUDGED_OVER_STEPS)  # beside a smooth path, which makes the gradient look sound
    if branches := view_of_branches(view, images):
        contenders, runners_up = (branches, *contenders), tuple(one for one in runners_up if not reads_one_branch(one))
        seen = "The model mixes several answers, and its output shows next to no slope in one of them."
        observed.add(Check("saturated-branch", seen, cured=True))
    observed.add(_probabilities(model))
    randomness = observed.add(_randomness(view, images, labels) if model.is_random else Check("random-outputs"))
    flat, repaired = set(), {}
    for name, score in scores.items():
        view = _with_backward(view, partial(score_objective, score=score), images, observed, name)
        if found := repaired_score(view, name, score, images, generator):
            score = repaired[name] = found[0]
            observed.add(found[1])
        if not score_objective(view, score).with_gradient(images[:4])[1].any():
            flat.add(name)
    precision, fast = "float32", view
    attacked: tuple[Tensor, ...] = ()
    if radii.any():
        if not randomness.in_doubt:  # or the verdict is settled, and these would mostly measure the noise
            attacked = one_against_many(view, region.local, labels, generator, observed)
            unlimited_attack(view, images, labels, generator, observed)
        observed.masked |= observed.add(label_only(view, images)).in_doubt
        if many_steps and not view.repair:
            precision, fast = _fastest(view, region.local, labels)
    model.take_backward_errors()
    diagnosis = Diagnosis(
        exact=view,
        fast=fast,
        probe=(images, labels),
        precision=precision,
        checks=tuple(observed.checks),
        attacked=attacked,
        masked=observed.masked,
        flat_scores=frozenset(flat),
        runners_up=runners_up,
        contenders=contenders,
        suspects=images[observed.suspects],
        scores=repaired,
        causes=causes,
    )
    if diagnosis.questioned and not (view.repair or in_doubt) and has_repairs(model, images):
        return diagnose(model, images, labels, threat, epsilons, generator, scores, many_steps, True)
    return diagnosis


def _checked(view: View, images: Tensor, labels: Tensor, observed: Observations) -> View:
    """The view, after the checks on its scale, its backward pass and its gradients, with the cures that they found."""
    view = _scaled(view, images, labels, observed)
    view = _with_backward(view, partial(cross_entropy, labels=labels[:_FEW]), images[:_FEW], observed)
    return _with_gradients(view, images, labels, observed)


def _repair_checks(
    view: View, causes: frozenset[Cause], region: Region, labels: Tensor, generator: torch.Generator
) -> Iterator[Check]:
    yield Check("repaired-gradient", in_words(causes), cured=True)
    if _can_be_nudged(region) and any(cause.kind in (*STEPS, *BRIDGES) for cause in causes):
        real = margin(view.on_real_values().unaligned(), labels)
        if _has_steps(causes) or wrong_gradients(real, region.centre, generator).float().mean() > 0.5:
            yield _NUDGED_OVER_STEPS


def _can_be_nudged(region: Region) -> bool:
    """A small change to a pixel costs less than a large one."""
    return not (region.bounds_each_pixel or region.counts_pixels)


def _has_steps(causes: frozenset[Cause]) -> bool:
    return any(cause.kind in STEPS for cause in causes)


def _with_noise(view: View, images: Tensor, labels: Tensor) -> View:
    if not view.model.is_random:
        return view
    view = replace(view, draws=SEARCH_DRAWS)
    first, second = (leads(view.logits(images), labels).amax(dim=1) for _ in range(2))
    return replace(view, noise=1.5 * float((first - second).nan_to_num(0, 0, 0).square().mean().sqrt()) / view.spread)


def _probabilities(model: Model) -> Check:
    if model.gives_probabilities:
        return Check("probabilities", "The model returns probabilities, not logits.", cured=True)
    if model.hides_logits:
        return Check("probabilities", "The model computes its output from probabilities.", cured=True)
    return Check("probabilities")


def _scaled(view: View, images: Tensor, labels: Tensor, observed: Observations) -> View:
    logits = view.unaligned().logits(images)
    view = _with_noise(replace(view, spread=typical_spread(logits)), images, labels)
    saturated = int((leads(logits, labels).logsumexp(dim=1) < _SATURATED).sum())
    if saturated > len(images) / 4 or view.spread > _SOUND_SPREADS[1]:
        seen = f"Cross-entropy saturated on {saturated} of {len(images)} probed images."
        observed.add(Check("saturated-loss", seen, cured=True))
        return view.scale_free()
    observed.add(Check("saturated-loss"))
    return view.scale_free() if view.repair or view.spread < _SOUND_SPREADS[0] else view


def _randomness(view: View, images: Tensor, labels: Tensor) -> Check:
    model, seen = view.model, "The model gives different outputs for the same image."
    majority = Judge(model).read(images, labels).prediction
    draws = [replace(view, draws=1).logits(images).argmax(dim=1) for _ in range(SEARCH_DRAWS)]
    if (dissent := float((torch.stack(draws) != majority).float().mean())) > _MOST_DISSENT:
        return Check("random-outputs", f"{seen} {dissent:.0%} of its answers differ from the majority that was judged.")
    first, second = (unit(cross_entropy(view, labels).with_gradient(images)[1]) for _ in range(2))
    if (first * second).sum(dim=(1, 2, 3)).median() < _LEAST_COSINE:
        return Check("random-outputs", f"{seen} Even averaged over {SEARCH_DRAWS} draws, its gradients are noisy.")
    return Check("random-outputs", seen, cured=True)


def _with_backward(
    view: View,
    objective: Callable[[View], Objective],
    images: Tensor,
    observed: Observations,
    score: str | None = None,
) -> View:
    """The view with a way to run the backward pass that raises no error, if there is one."""
    model, subject = view.model, "the model" if score is None else f"the score {score}"

    def errors(way: View) -> list[str]:
        model.take_backward_errors()
        objective(way).with_gradient(images)
        return model.take_backward_errors()

    try:
        if not (raised := errors(view)):
            if score is None:
                observed.add(Check("backward-error"))
            return view
    except Exception as error:  # users' models fail in many ways on images that ask for a gradient
        if is_device_fault(error) or score is not None:
            raise
        observed.add(Check("backward-error", f"Asked for a gradient, {subject} raised {first_line(error)}"))
        return replace(view, model=replace(model, takes_gradients=False))
    cured = next((way for backward in WAYS if not errors(way := replace(view, backward=backward))), None)
    observed.add(Check("backward-error", f"The backward pass of {subject} raised {raised[0]}", bool(cured), score))
    return cured or view


def _with_gradients(view: View, images: Tensor, labels: Tensor, observed: Observations) -> View:
    """The view, moved off the pixel range's ends if need be."""

    def gradient(view: View, images: Tensor) -> Tensor:
        return cross_entropy(view, labels[: len(images)]).with_gradient(images)[1]

    tally = view.model.tally
    non_finite_before = int(tally.non_finite_gradients)
    is_zero = ~gradient(view, images).flatten(1).any(dim=1)
    zero, non_finite = int(is_zero.sum()), int(tally.non_finite_gradients) - non_finite_before
    observed.masked |= max(zero, non_finite) > len(images) / 4
    seen = f"The gradient was zero on {zero} of {len(images)} probed images."
    observed.add(Check("zero-gradients", seen, cured=True) if zero else Check("zero-gradients"), is_zero)
    if non_finite:
        seen = f"The gradient was NaN or infinite on {non_finite} of {len(images)} probed images."
        observed.add(Check("non-finite-gradients", seen, cured=True))
    elif not is_zero.all():
        observed.add(Check("non-finite-gradients"))
    # Square roots and logarithms of a black pixel fail in the same way as clamping, and have the same cure.
    inside, black_and_white = replace(view, inside_box=True), images[:_FEW].round()
    within, at_the_ends = (int((gradient(one, black_and_white) != 0).sum()) for one in (inside, view))
    is_clamped = within > 1.25 * at_the_ends
    observed.has_gradient = is_clamped or not is_zero.all()
    if is_clamped:
        observed.add(Check("clamped-input", "The model has no gradient at pure black or white pixels.", cured=True))
    elif at_the_ends:
        observed.add(Check("clamped-input"))
    return inside if is_clamped else view


def _fastest(view: View, region: Region, labels: Tensor) -> tuple[str, View]:
    """The first fast copy that gives the true loss, and whose gradients climb it as well as the model's own."""
    module = view.model.module
    convolutions = sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Conv2d))
    # A linear layer uses each weight once for a token, where a convolution does so at every position.
    dense = sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Linear))
    if convolutions + dense / 10 < _WORTH_A_COPY or view.model.is_random or view.model.on_cpu:
        return "float32", view
    truth = cross_entropy(view, labels)
    before = truth(region.centre).value

    def gain(candidate: View) -> Tensor:
        return truth(pgd(cross_entropy(candidate, labels), region.centre, region, steps=4).images).value - before

    reference = gain(view).clamp_min(1e-12)
    for precision, build in fast_copies(module, region.centre):
        try:
            candidate = replace(view, fast_copy=build())
            error = (cross_entropy(candidate, labels)(region.centre).value - before).abs().mean() * view.temperature
            strength = (gain(candidate) / reference).clamp_max(1.1).mean()
            if error <= _COPY_ERROR * view.spread and strength >= _COPY_STRENGTH:
                return precision, candidate
        except Exception:  # users' models fail in many ways; for one, .view() fails on channels-last tensors
            continue
    return "float32", view
