"""The evaluation checks itself on a few images before it starts, and adapts the search to what it finds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from robust_cusp.attacks.backward import WAYS
from robust_cusp.attacks.balls import Ball, make_ball, unit
from robust_cusp.attacks.evasion import score_objective
from robust_cusp.attacks.gradient import pgd
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import Objective, cross_entropy, leads
from robust_cusp.attacks.search import Search
from robust_cusp.attacks.symptoms import label_only, race, unlimited_attack
from robust_cusp.errors import first_line
from robust_cusp.evaluation.checks import Check
from robust_cusp.hardware import is_device_fault
from robust_cusp.models.classifier import Classifier
from robust_cusp.models.fast import stand_ins
from robust_cusp.models.logits import typical_spread
from robust_cusp.models.output import Score

SEARCH_DRAWS = 8
# Below these log-odds float32 rounds the true class's probability to 1.
_SATURATED = -16.6
_SOUND_SPREADS = (0.05, 50.0)
# Averaging cures randomness if two averaged gradients are this alike, and few single draws leave the majority.
_LEAST_COSINE, _MOST_DISSENT = 0.9, 0.05
# A smaller network spends its time between layers, where a stand-in gains nothing.
_WORTH_A_STAND_IN = 200_000
_STAND_IN_STRENGTH = 0.97
# As a share of the spread. A larger error in the loss makes a search keep the wrong point as its best.
_STAND_IN_ERROR = 0.02
_ALWAYS_RUN = (
    "probabilities", "random-outputs", "saturated-loss", "backward-error", "zero-gradients", "non-finite-gradients",
    "clamped-input",
)  # fmt: skip


@dataclass(frozen=True)
class Diagnosis:
    exact: Search
    fast: Search
    precision: str
    checks: tuple[Check, ...]
    probe: tuple[Tensor, Tensor]
    """The images that were probed, and their labels."""
    attacked: tuple[Tensor, ...]
    """Their versions under each of the probe's attacks."""
    masked: bool
    """The model gives no usable gradient, so gradient-free attacks get every image."""
    flat_scores: frozenset[str]

    @property
    def doubted(self) -> bool:
        """Plain gradient attacks cannot be trusted on this model."""
        return any(check.escalates for check in self.checks)


def diagnose(
    classifier: Classifier,
    images: Tensor,
    labels: Tensor,
    norm: str,
    epsilons: Sequence[float],
    generator: torch.Generator,
    scores: Mapping[str, Score],
    many_steps: bool,
) -> Diagnosis:
    """`images` are a few that the model gets right, or any few if it gets none right. A stand-in is only
    sought for `many_steps`.
    """
    checks = [Check(check) for check in _ALWAYS_RUN]
    search = _scaled(Search(classifier), images, labels, checks)
    search = _with_backward(search, partial(cross_entropy, labels=labels), images, checks)
    search, masked = _with_gradients(search, images, labels, checks)
    if search.through_rounding and norm == "l2":  # there a nudge over a step gains more than the gradient knows
        checks.append(Check("zero-gradients", "The model rounds values, which hides its weakest points under L2."))
    if classifier.is_random:
        checks.append(_randomness(search, images, labels))
    flat = set()
    for name, score in scores.items():
        search = _with_backward(search, partial(score_objective, score=score), images, checks, name)
        if not score_objective(search, score).with_gradient(images[:4])[1].any():
            flat.add(name)
    radii = torch.tensor([eps for eps in epsilons if eps > 0], device=images.device)
    precision, fast = "float32", search
    attacked: tuple[Tensor, ...] = ()
    if len(radii):
        ball = make_ball(norm, images, radii[torch.linspace(0, len(radii) - 1, len(images)).round().long()])
        attacked = race(search, ball, labels, generator, checks)
        symptoms = [*unlimited_attack(search, images, labels, generator), label_only(classifier, images)]
        masked |= any(check.in_doubt for check in symptoms)
        checks += symptoms
        if many_steps:
            precision, fast = _fastest(search, ball, labels)
    classifier.take_backward_errors()
    return Diagnosis(search, fast, precision, tuple(checks), (images, labels), attacked, masked, frozenset(flat))


def _scaled(search: Search, images: Tensor, labels: Tensor, checks: list[Check]) -> Search:
    if search.classifier.gives_probabilities:
        checks.append(Check("probabilities", "The model returns probabilities, not logits.", cured=True))
    elif search.classifier.hides_logits:
        checks.append(Check("probabilities", "The model computes its output from probabilities.", cured=True))
    evidence = search.evidence(images)
    search = replace(search, spread=typical_spread(evidence))
    if search.classifier.is_random:
        search = replace(search, draws=SEARCH_DRAWS)
        first, second = (leads(search.evidence(images), labels).amax(dim=1) for _ in range(2))
        search = replace(
            search, noise=1.5 * float((first - second).nan_to_num(0, 0, 0).square().mean().sqrt()) / search.spread
        )
    saturated = int((leads(evidence, labels).logsumexp(dim=1) < _SATURATED).sum())
    if saturated > len(images) / 4 or search.spread > _SOUND_SPREADS[1]:
        seen = f"Cross-entropy saturated on {saturated} of {len(images)} probed images."
        checks.append(Check("saturated-loss", seen, cured=True))
        return search.scale_free()
    return search.scale_free() if search.spread < _SOUND_SPREADS[0] else search


def _randomness(search: Search, images: Tensor, labels: Tensor) -> Check:
    classifier, seen = search.classifier, "The model gives different outputs for the same image."
    majority = Judge(classifier).read(images, labels).prediction
    draws = [replace(search, draws=1).evidence(images).argmax(dim=1) for _ in range(SEARCH_DRAWS)]
    if (dissent := float((torch.stack(draws) != majority).float().mean())) > _MOST_DISSENT:
        return Check("random-outputs", f"{seen} {dissent:.0%} of its answers differ from the majority that was judged.")
    first, second = (unit(cross_entropy(search, labels).with_gradient(images)[1]) for _ in range(2))
    if (first * second).sum(dim=(1, 2, 3)).median() < _LEAST_COSINE:
        return Check("random-outputs", f"{seen} Even averaged over {SEARCH_DRAWS} draws, its gradients are noisy.")
    return Check("random-outputs", seen, cured=True)


def _with_backward(
    search: Search,
    objective: Callable[[Search], Objective],
    images: Tensor,
    checks: list[Check],
    score: str | None = None,
) -> Search:
    """The search with a way to run the backward pass that raises no error, if there is one."""
    classifier, subject = search.classifier, "the model" if score is None else f"the score {score}"

    def errors(way: Search) -> list[str]:
        classifier.take_backward_errors()
        objective(way).with_gradient(images)
        return classifier.take_backward_errors()

    try:
        if not (raised := errors(search)):
            return search
    except Exception as error:  # users' models fail in many ways on images that ask for a gradient
        if is_device_fault(error) or score is not None:
            raise
        checks.append(Check("backward-error", f"Asked for a gradient, {subject} raised {first_line(error)}"))
        return replace(search, opaque=True)
    cured = next((way for backward in WAYS if not errors(way := replace(search, backward=backward))), None)
    checks.append(Check("backward-error", f"The backward pass of {subject} raised {raised[0]}", bool(cured), score))
    return cured or search


def _with_gradients(search: Search, images: Tensor, labels: Tensor, checks: list[Check]) -> tuple[Search, bool]:
    """The search with whatever repairs its gradients need, and whether they are masked on many images."""

    def gradient(search: Search, images: Tensor) -> Tensor:
        return cross_entropy(search, labels).with_gradient(images)[1]

    tally = search.classifier.tally
    non_finite_before = int(tally.non_finite_gradients)
    plain = gradient(search, images)
    if non_finite := int(tally.non_finite_gradients) - non_finite_before:
        seen = f"The gradient was NaN or infinite on {non_finite} of {len(images)} probed images."
        checks.append(Check("non-finite-gradients", seen, cured=True))
    if zero := int((plain == 0).flatten(1).all(dim=1).sum()):
        checks.append(Check("zero-gradients", f"The gradient was zero on {zero} of {len(images)} probed images.", True))
    through = replace(search, through_rounding=True)
    if (gradient(through, images) != 0).sum() > 1.25 * (plain != 0).sum():
        checks.append(Check("zero-gradients", "The model rounds values, which makes its gradient zero.", cured=True))
        search = through
    # Square roots and logarithms of a black pixel fail in the same way as clamping, and have the same cure.
    inside, black_and_white = replace(search, inside_box=True), images.round()
    if (gradient(inside, black_and_white) != 0).sum() > 1.25 * (gradient(search, black_and_white) != 0).sum():
        checks.append(Check("clamped-input", "The model has no gradient at pure black or white pixels.", cured=True))
        search = inside
    return search, search.through_rounding or max(zero, non_finite) > len(images) / 4


def _fastest(search: Search, ball: Ball, labels: Tensor) -> tuple[str, Search]:
    """The first stand-in that gives the true loss, and whose gradients climb it as well as the model's own."""
    module = search.classifier.module
    convolutions = sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Conv2d))
    if convolutions < _WORTH_A_STAND_IN or search.classifier.is_random:
        return "float32", search
    truth = cross_entropy(search, labels)
    before = truth(ball.centre).value

    def gain(candidate: Search) -> Tensor:
        return truth(pgd(cross_entropy(candidate, labels), ball.centre, ball, steps=4).images).value - before

    reference = gain(search).clamp_min(1e-12)
    for precision, build in stand_ins(module, ball.centre):
        try:
            candidate = replace(search, stand_in=build())
            error = (cross_entropy(candidate, labels)(ball.centre).value - before).abs().mean() * search.temperature
            strength = (gain(candidate) / reference).clamp_max(1.1).mean()
            if error <= _STAND_IN_ERROR * search.spread and strength >= _STAND_IN_STRENGTH:
                return precision, candidate
        except Exception:  # users' models fail in many ways; for one, .view() fails on channels-last tensors
            continue
    return "float32", search
