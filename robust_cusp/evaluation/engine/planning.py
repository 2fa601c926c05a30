"""Deciding how to attack one model: from a probe beforehand, and again if the sweep itself casts doubt."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.attacks.checks.probe import diagnose
from robust_cusp.attacks.registry import ADAPTIVE, ATTACKS, WORST_CASE, Attack
from robust_cusp.evaluation.preparation.preflight import first_images
from robust_cusp.evaluation.preparation.subjects import Subject
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.scores.catalogue import GUIDES
from robust_cusp.threats.registry import THREATS

_PROBED_IMAGES, _PROBED_VALUES = 32, 600_000


@dataclass(frozen=True)
class Plan:
    """What was decided for one model before its images are attacked."""

    number: int
    subject: Subject
    diagnosis: Diagnosis
    settings: SweepSettings
    known: Mapping[str, Attack]
    """The registry's attacks, and the user's."""

    @property
    def attacks(self) -> tuple[str, ...]:
        """Where gradient attacks are in doubt, the worst-case search joins them unasked."""
        asked = self.settings.attacks
        return asked + (WORST_CASE,) * (self.diagnosis.doubted and WORST_CASE not in asked)

    @property
    def converges(self) -> bool:
        return any(self.known[name].converges for name in self.attacks)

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
    def singles(self) -> list[Attack]:
        """PGD also runs, unreported, as the adaptive attack's starting point."""
        names = [name for name in self.attacks if name not in (WORST_CASE, ADAPTIVE)]
        return [self.known[name] for name in names + ["pgd"] * (ADAPTIVE in self.attacks and "pgd" not in names)]

    def cost(self, attack: Attack) -> float:
        """For one image and one epsilon."""
        return self.settings.steps_of(attack) if attack.steps else attack.cost

    @property
    def cost_per_image(self) -> float:
        each_epsilon = sum(map(self.cost, [*self.singles, *[ATTACKS[ADAPTIVE]] * len(self.subject.record.targets)]))
        return len(self.settings.eps) * each_epsilon + ATTACKS[WORST_CASE].cost * (WORST_CASE in self.attacks)

    @property
    def image_bytes(self) -> int:
        """Of all the images that it will record."""
        curves = len(set(self.attacks) - {ADAPTIVE}) + len(self.subject.record.targets) + self.settings.review
        return 4 * (1 + curves * len(self.settings.eps)) * len(self.subject.split) * math.prod(self.subject.split.shape)


def plan_for(number: int, subject: Subject, settings: SweepSettings, known: Mapping[str, Attack]) -> Plan:
    right = subject.predictions == subject.split.labels
    count = min(_PROBED_IMAGES, max(4, _PROBED_VALUES // int(np.prod(subject.split.shape))))
    probe = (subject.split[right] if right.any() else subject.split).stratified(count, settings.seed)
    device = subject.model.device
    images = first_images(probe, device, count)
    labels = torch.from_numpy(probe.labels[: len(images)]).to(device)
    generator = torch.Generator(device).manual_seed(settings.seed)
    many_steps = ADAPTIVE in settings.attacks or any(
        known[name].converges and known[name].steps for name in settings.attacks
    )
    # The softmax scores are flat only where the model is, which the diagnosis covers.
    scores = {name: subject.scores[name] for name in subject.record.targets if name not in ("max-softmax", *GUIDES)}
    threat = THREATS[settings.norm]
    diagnosis = diagnose(subject.model, images, labels, threat, settings.eps, generator, scores, many_steps)
    return Plan(number, subject, diagnosis, settings, known)
