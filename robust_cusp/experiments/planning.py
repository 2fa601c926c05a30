"""Deciding how to attack one model: from a probe beforehand, and again if the sweep itself casts doubt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robust_cusp.attacks.diagnosis import Diagnosis, diagnose
from robust_cusp.attacks.evasion import unsquashed
from robust_cusp.epsilon import format_eps
from robust_cusp.experiments.pieces import Piece
from robust_cusp.experiments.preflight import first_images
from robust_cusp.experiments.subjects import Subject
from robust_cusp.results import is_wrong
from robust_cusp.scores.catalogue import GUIDES
from robust_cusp.settings import NOTABLE_SHARE, SweepSettings

_PROBED_IMAGES, _PROBED_VALUES = 32, 600_000


@dataclass(frozen=True)
class Plan:
    """What was decided for one model before its images are attacked."""

    subject: Subject
    diagnosis: Diagnosis
    settings: SweepSettings
    attacks: tuple[str, ...]
    gradient_free_scores: frozenset[str]

    @cached_property
    def decoys(self) -> Callable[[str], tuple[Tensor, Tensor]]:
        """Read once for all chunks, and let go with the plan."""
        return cache(self.subject.decoys)

    @property
    def singles(self) -> list[str]:
        """PGD also runs, unreported, as the adaptive attack's starting point."""
        names = [name for name in self.attacks if name not in ("worst-case", "adaptive")]
        return names + ["pgd"] * ("adaptive" in self.attacks and "pgd" not in names)

    def cost(self, attack: str) -> float:
        """Rough gradients for one image and one epsilon, which only the progress bar uses."""
        fixed = {"fgm": 0.5, "fgsm": 0.5, "adaptive": 25, "worst-case": 400 / len(self.settings.eps), "square": 1000}
        return fixed.get(attack, self.settings.steps_of(attack))

    @property
    def cost_per_image(self) -> float:
        names = self.singles + ["worst-case"] * ("worst-case" in self.attacks)
        names += ["adaptive"] * len(self.subject.targets) * ("adaptive" in self.attacks)
        return len(self.settings.eps) * sum(map(self.cost, names))


def plan_for(subject: Subject, settings: SweepSettings) -> Plan:
    right = subject.predictions == subject.split.labels
    count = min(_PROBED_IMAGES, max(4, _PROBED_VALUES // int(np.prod(subject.split.shape))))
    probe = (subject.split[right] if right.any() else subject.split).stratified(count, settings.seed)
    device = subject.classifier.device
    images = first_images(probe, device, count)
    labels = torch.from_numpy(probe.labels[: len(images)]).to(device)
    generator = torch.Generator(device).manual_seed(settings.seed)
    many_steps = any(name.startswith(("pgd", "apgd", "adaptive")) for name in settings.attacks)
    diagnosis = diagnose(subject.classifier, images, labels, settings.norm, settings.eps, generator, many_steps)

    def has_gradient(name: str) -> bool:
        with torch.enable_grad():
            batch = images[:4].clone().requires_grad_()
            return bool(diagnosis.exact.gradient(unsquashed(subject.scores[name])(diagnosis.exact(batch)), batch).any())

    # The softmax scores are flat only where the model is, which the diagnosis covers.
    targets = [name for name in subject.facts["targets"] if name not in ("max-softmax", *GUIDES)]
    flat = frozenset(name for name in targets if not has_gradient(name))
    return acting_on(diagnosis, Plan(subject, diagnosis, settings, settings.attacks, flat))


def acting_on(diagnosis: Diagnosis, plan: Plan) -> Plan:
    """Where gradient attacks are in doubt, the worst-case search joins them unasked."""
    attacks = plan.attacks + ("worst-case",) * (diagnosis.doubted and "worst-case" not in plan.attacks)
    return replace(plan, diagnosis=diagnosis, attacks=attacks)


def sweep_doubts(pieces: list[Piece]) -> dict[str, str]:
    """The checks that the whole sweep fails, though a few probed images may not have shown it."""
    doubts = {}
    for check, name, kind in (
        ("zero-gradients", "stalled_steps", "zero"),
        ("non-finite-gradients", "non_finite_gradients", "NaN or infinite"),
    ):
        if count := sum(piece.counts.get(name, 0) for piece in pieces):
            doubts[check] = f"{count:,} gradients were {kind} during the sweep."
    samples = pd.concat([piece.samples[["attack", "norm", "eps", "label", "prediction"]] for piece in pieces])
    broken = is_wrong(samples).groupby([samples["attack"], samples["norm"], samples["eps"]]).agg(["sum", "size"])
    for (attack, norm, eps), (count, images) in broken.iterrows():
        many = broken["sum"].get(("pgd", norm, eps), count)
        if attack in ("fgm", "fgsm") and count - many > max(1, NOTABLE_SHARE * images):
            doubts["one-step-wins"] = (
                f"At ε = {format_eps(eps)}, one step left {count} images wrong, but PGD only {many}."
            )
    return doubts
