"""Deciding how to attack one model: from a probe beforehand, and again if the sweep itself casts doubt."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.checks.diagnosis import Diagnosis, diagnose
from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.evaluation.preparation.preflight import first_images
from robust_cusp.evaluation.preparation.subjects import Subject
from robust_cusp.evaluation.settings import CONVERGING, ITERATIVE, SweepSettings
from robust_cusp.scores.catalogue import GUIDES

_PROBED_IMAGES, _PROBED_VALUES = 32, 600_000


@dataclass(frozen=True)
class Plan:
    """What was decided for one model before its images are attacked."""

    subject: Subject
    diagnosis: Diagnosis
    settings: SweepSettings

    @property
    def attacks(self) -> tuple[str, ...]:
        """Where gradient attacks are in doubt, the worst-case search joins them unasked."""
        asked = self.settings.attacks
        return asked + ("worst-case",) * (self.diagnosis.doubted and "worst-case" not in asked)

    @property
    def converges(self) -> bool:
        return not CONVERGING.isdisjoint(self.attacks)

    def escalated(self, checks: Iterable[Check]) -> "Plan":
        """The plan to start again with after these checks on its sweep, or else itself."""
        if self.diagnosis.doubted or not (doubts := [check for check in checks if check.escalates]):
            return self
        return replace(self, diagnosis=replace(self.diagnosis, checks=(*self.diagnosis.checks, *doubts)))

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
    device = subject.model.device
    images = first_images(probe, device, count)
    labels = torch.from_numpy(probe.labels[: len(images)]).to(device)
    generator = torch.Generator(device).manual_seed(settings.seed)
    many_steps = not {*ITERATIVE, "adaptive"}.isdisjoint(settings.attacks)
    # The softmax scores are flat only where the model is, which the diagnosis covers.
    scores = {name: subject.scores[name] for name in subject.facts["targets"] if name not in ("max-softmax", *GUIDES)}
    diagnosis = diagnose(subject.model, images, labels, settings.norm, settings.eps, generator, scores, many_steps)
    return Plan(subject, diagnosis, settings)
