"""The evaluation checks itself on a few images before it starts, and adapts the search to what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_cusp.attacks.apgd import apgd
from robust_cusp.attacks.balls import Ball, make_ball
from robust_cusp.attacks.gradient import one_step, pgd
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.objectives import cross_entropy, leads, margin
from robust_cusp.attacks.search import Search
from robust_cusp.attacks.square import square
from robust_cusp.hardware import is_device_fault
from robust_cusp.models.classifier import Classifier
from robust_cusp.models.fast import stand_ins

SEARCH_DRAWS = 8
# Below these log-odds float32 rounds the true class's probability to 1.
_SATURATED = -16.6
_SOUND_SPREADS = (0.05, 50.0)
# A smaller network spends its time between layers, where a stand-in gains nothing.
_WORTH_A_STAND_IN = 200_000
_STAND_IN_STRENGTH = 0.97
# As a share of the spread. A larger error in the loss makes a search keep the wrong point as its best.
_STAND_IN_ERROR = 0.02


@dataclass(frozen=True)
class Diagnosis:
    exact: Search
    fast: Search
    precision: str
    failed: dict[str, str]
    """The checks that failed, each with what was seen."""
    ran: tuple[str, ...]
    probe: tuple[Tensor, Tensor]
    """The images that were probed, and their labels."""
    masked: bool
    """The model gives no usable gradient, so gradient-free attacks get every image."""

    @property
    def doubted(self) -> bool:
        """Plain gradient attacks cannot be trusted on this model."""
        doubts = {
            "zero-gradients",
            "non-finite-gradients",
            "one-step-wins",
            "gradient-free-wins",
            "unbounded-survivors",
        }
        return bool(doubts & self.failed.keys())


def diagnose(
    classifier: Classifier,
    images: Tensor,
    labels: Tensor,
    norm: str,
    epsilons: Sequence[float],
    generator: torch.Generator,
    many_steps: bool = True,
) -> Diagnosis:
    """`images` are a few that the model gets right, or any few if it gets none right. A stand-in is only
    sought for `many_steps`.
    """
    failed: dict[str, str] = {}
    search = _scaled(Search(classifier), images, labels, failed)
    search, masked = _with_gradients(search, images, labels, failed)
    ran = (
        "probabilities",
        "random-outputs",
        "saturated-loss",
        "zero-gradients",
        "non-finite-gradients",
        "clamped-input",
    )
    radii = torch.tensor([eps for eps in epsilons if eps > 0], device=images.device)
    if not len(radii):
        return Diagnosis(search, search, "float32", failed, ran, (images, labels), masked)
    ball = make_ball(norm, images, radii[torch.linspace(0, len(radii) - 1, len(images)).round().long()])
    _race(search, ball, labels, generator, failed)
    precision, fast = _fastest(search, ball, labels) if many_steps else ("float32", search)
    races = ("one-step-wins", "gradient-free-wins", "unbounded-survivors")
    return Diagnosis(
        search, fast, precision, failed, ran + races, (images, labels), masked or "unbounded-survivors" in failed
    )


def _scaled(search: Search, images: Tensor, labels: Tensor, failed: dict[str, str]) -> Search:
    if search.classifier.gives_probabilities:
        failed["probabilities"] = "The model returns probabilities, not logits."
    elif search.classifier.hides_logits:
        failed["probabilities"] = "The model computes its output from probabilities."
    evidence = search.evidence(images).nan_to_num(neginf=torch.nan)
    spreads = evidence.nan_to_num(nan=-torch.inf).amax(dim=1) - evidence.nanmean(dim=1)
    spread = float(spreads.median()) or 1.0
    search = replace(search, spread=spread)
    if search.classifier.is_random:
        failed["random-outputs"] = "The model gives different outputs for the same image."
        search = replace(search, draws=SEARCH_DRAWS)
        jitter = (search.evidence(images) - search.evidence(images)).square().mean().sqrt()
        search = replace(search, noise=2 * float(jitter) / spread)
    saturated = int((leads(evidence, labels).logsumexp(dim=1) < _SATURATED).sum())
    if saturated > len(images) / 4 or spread > _SOUND_SPREADS[1]:
        failed["saturated-loss"] = f"Cross-entropy saturated on {saturated} of {len(images)} probed images."
    return search.scale_free() if "saturated-loss" in failed or spread < _SOUND_SPREADS[0] else search


def _with_gradients(search: Search, images: Tensor, labels: Tensor, failed: dict[str, str]) -> tuple[Search, bool]:
    """The search with whatever repairs its gradients need, and whether they are masked on many images."""

    def gradient(search: Search, images: Tensor) -> Tensor:
        return cross_entropy(search, labels).with_gradient(images)[1]

    tally = search.classifier.tally
    non_finite_before = int(tally.non_finite_gradients)
    try:
        plain = gradient(search, images)
    except RuntimeError as error:
        if is_device_fault(error):
            raise
        search = replace(search, opaque=True)
        plain = gradient(search, images)
    if non_finite := int(tally.non_finite_gradients) - non_finite_before:
        failed["non-finite-gradients"] = (
            f"The gradient was NaN or infinite on {non_finite} of {len(images)} probed images."
        )
    if zero := int((plain == 0).flatten(1).all(dim=1).sum()):
        failed["zero-gradients"] = f"The gradient was zero on {zero} of {len(images)} probed images."
    through = replace(search, through_rounding=True)
    if (gradient(through, images) != 0).sum() > 1.25 * (plain != 0).sum():
        failed["zero-gradients"] = "The model rounds values, which makes its gradient zero."
        search = through
    # Square roots and logarithms of a black pixel fail in the same way as clamping, and have the same cure.
    inside, black_and_white = replace(search, inside_box=True), images.round()
    if (gradient(inside, black_and_white) != 0).sum() > 1.25 * (gradient(search, black_and_white) != 0).sum():
        failed["clamped-input"] = "The model has no gradient at pure black or white pixels."
        search = inside
    return search, search.through_rounding or max(zero, non_finite) > len(images) / 4


def _race(search: Search, ball: Ball, labels: Tensor, generator: torch.Generator, failed: dict[str, str]) -> None:
    """The signs of masked gradients in Athalye, Carlini and Wagner, "Obfuscated Gradients". Never on a stand-in,
    whose rounding weakens the random search."""
    judge, objective = Judge(search.classifier), cross_entropy(search, labels)
    one = judge(one_step(objective.with_gradient(ball.centre)[1], ball), ball, labels).wrong
    many = judge(apgd(objective, ball.start(generator), ball, 20, stop_early=True).images, ball, labels).wrong
    if one.sum() >= many.sum() + 2:
        failed["one-step-wins"] = f"One step broke {int(one.sum())} probed images, but 20 steps only {int(many.sum())}."
    if not many.all():
        found = square(margin(search, labels)[~many], ball[~many], generator, queries=100)
        if (more := int(judge(found.images, ball[~many], labels[~many]).wrong.sum())) >= 2:
            failed["gradient-free-wins"] = f"Random search broke {more} probed images that gradient steps had not."
    everything = make_ball("linf", ball.centre, 1.0)
    found = apgd(cross_entropy(search.scale_free(), labels), ball.centre, everything, 100, stop_early=True)
    if (left := ~found.success).any():
        found = apgd(
            margin(search, labels)[left], everything[left].start(generator), everything[left], 50, stop_early=True
        )
        if survivors := int((~judge(found.images, everything[left], labels[left]).wrong).sum()):
            failed["unbounded-survivors"] = f"{survivors} probed image(s) withstood a gradient attack with no limit."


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
