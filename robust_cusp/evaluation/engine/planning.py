"""Deciding how to attack one model: from a probe beforehand, and again if the sweep itself casts doubt."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.checks.choice import view_of
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.attacks.checks.probe import PROBED_IMAGES, diagnose
from robust_cusp.attacks.checks.race import has_repairs
from robust_cusp.attacks.registry import ADAPTIVE, ATTACKS, OUTSIDERS, WORST_CASE, Attack
from robust_cusp.evaluation.preparation.preflight import first_images
from robust_cusp.evaluation.preparation.subjects import Subject
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.scores.catalogue import GUIDES
from robust_cusp.threats.registry import THREATS

_PROBED_VALUES = 600_000
_MANY_EPSILONS, _EVADED_APART = 32, 1.1


@dataclass(frozen=True)
class Plan:
    """What was decided for one model before its images are attacked."""

    number: int
    subject: Subject
    diagnosis: Diagnosis
    settings: SweepSettings
    known: Mapping[str, Attack]
    """The registry's attacks, and the user's."""
    rivals: int = 0
    """How many other models the run has."""

    @property
    def by_queries(self) -> bool:
        return _by_queries(self.subject, self.settings)

    @property
    def attacks(self) -> tuple[str, ...]:
        """Where gradients are in doubt or had to be repaired, the worst-case search joins in unasked."""
        asked = self.settings.attacks
        if self.subject.model.meter:
            return (WORST_CASE, *(name for name in asked if self.known[name].is_users))
        return asked + (WORST_CASE,) * (self.diagnosis.needs_search and WORST_CASE not in asked)

    @property
    def converges(self) -> bool:
        return any(self.known[name].converges for name in self.attacks)

    def escalated(self, checks: Iterable[Check]) -> "Plan":
        """The plan to start again with after these checks on its sweep, or else itself."""
        doubts = [check for check in checks if check.escalates]
        # Once some images are in question, the search finds any others like them by itself.
        is_news = any(check.is_widespread for check in doubts) if self.diagnosis.questioned else bool(doubts)
        if self.by_queries or self.diagnosis.doubted or not is_news:
            return self
        if not self.diagnosis.exact.repair and has_repairs(self.subject.model, self.diagnosis.probe[0]):
            repaired = plan_for(self.number, self.subject, self.settings, self.known, in_doubt=True)
            if repaired.diagnosis.exact.repair:
                return repaired
        return replace(self, diagnosis=replace(self.diagnosis, checks=(*self.diagnosis.checks, *doubts)))

    @cached_property
    def decoys(self) -> Callable[[str], tuple[Tensor, Tensor]]:
        """Read once for all chunks, and let go with the plan."""
        return cache(self.subject.decoys)

    @cached_property
    def searched_levels(self) -> frozenset[int]:
        """Where `adaptive` runs all its stages. Among many epsilons whose breaks `worst-case` has found, those in
        between take a few steps further."""
        epsilons, levels = self.settings.eps, [0]
        apart = _EVADED_APART if len(epsilons) > _MANY_EPSILONS and WORST_CASE in self.attacks else 1
        for level, eps in enumerate(epsilons):
            if eps > apart * epsilons[levels[-1]]:
                levels.append(level)
        return frozenset([*levels, len(epsilons) - 1])

    @property
    def singles(self) -> list[Attack]:
        """PGD also runs, unreported, as the adaptive attack's starting point."""
        names = [name for name in self.attacks if name not in (WORST_CASE, ADAPTIVE, *OUTSIDERS)]
        wants_pgd = ADAPTIVE in self.attacks and "pgd" not in names and self.settings.follows_gradients
        return [self.known[name] for name in names + ["pgd"] * wants_pgd]

    def cost(self, attack: Attack) -> float:
        """For one image and one epsilon."""
        return self.settings.steps_of(attack) if attack.steps else attack.cost

    @property
    def cost_per_image(self) -> float:
        each_epsilon = sum(map(self.cost, [*self.singles, *[ATTACKS[ADAPTIVE]] * len(self.subject.record.targets)]))
        return len(self.settings.eps) * each_epsilon + sum(
            ATTACKS[name].cost for name in self.attacks if name in (WORST_CASE, *OUTSIDERS)
        )

    @property
    def image_bytes(self) -> int:
        """Of all the images that it will record."""
        curves = len(set(self.attacks) - {ADAPTIVE}) + len(self.subject.record.targets) + self.settings.review
        return 4 * (1 + curves * len(self.settings.eps)) * len(self.subject.split) * math.prod(self.subject.split.shape)


def _by_queries(subject: Subject, settings: SweepSettings) -> bool:
    """The worst case is searched with no gradient: the model gives none, or the threat has no use for one."""
    return bool(subject.model.meter) or not settings.follows_gradients


def plan_for(
    number: int, subject: Subject, settings: SweepSettings, known: Mapping[str, Attack], in_doubt: bool = False
) -> Plan:
    right = subject.predictions == subject.split.labels
    count = min(PROBED_IMAGES, max(4, _PROBED_VALUES // int(np.prod(subject.split.shape))))
    probe = (subject.split[right] if right.any() else subject.split).stratified(count, settings.seed)
    device = subject.model.device
    images = first_images(probe, device, count)
    labels = torch.from_numpy(probe.labels[: len(images)]).to(device)
    generator = torch.Generator(device).manual_seed(settings.seed)
    from_outside = subject.model.meter or set(settings.attacks) & set(OUTSIDERS)  # otherwise the race views them
    relatives = subject.model.relatives if from_outside else ()
    with private_randomness(settings.seed, device):
        surrogates = tuple(view_of(one, images, labels) for kind, one in relatives if kind == "surrogate")
    helpers: dict[str, Any] = {"surrogates": surrogates, "of_target": subject.target_images()}
    if _by_queries(subject, settings):  # the self-checks on gradients would tell nothing
        diagnosis = replace(Diagnosis.unchecked(subject.model, images, labels), **helpers)
        return Plan(number, subject, diagnosis, settings, known)
    many_steps = any(known[name].converges and not known[name].is_library for name in settings.attacks)
    # The softmax scores are flat only where the model is, which the diagnosis covers.
    scores = {name: subject.scores[name] for name in subject.record.targets if name not in ("max-softmax", *GUIDES)}
    threat = THREATS[settings.norm]
    with private_randomness(settings.seed, device):
        diagnosis = diagnose(
            subject.model, images, labels, threat, settings.eps, generator, scores, many_steps, in_doubt
        )
    return Plan(number, subject, replace(diagnosis, **helpers), settings, known)
