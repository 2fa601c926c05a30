"""The attacks that treat each epsilon separately, by name. Their results are raw: nothing is carried upward."""

from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.gradient.apgd import apgd
from robust_cusp.attacks.gradient.pgd import one_step, pgd
from robust_cusp.attacks.judge import Judge, Judgement
from robust_cusp.attacks.libraries import LibraryAttack
from robust_cusp.attacks.objectives import cross_entropy, dlr, leads, margin, top_rivals
from robust_cusp.evaluation.settings import SweepSettings, is_library
from robust_cusp.threats.region import Region, make_region

_TARGETS = 9
_EXTRA_STEPS = 20
# In units of the typical logit spread: what bf16 rounding in the search can hide.
_NEAR_MISS = 0.005
_EXACT_STEPS, _EXACT_STEP = 4, 0.125


class SingleAttacks:
    """Attacks the images of one chunk that are right when clean; the others count as wrong already."""

    def __init__(
        self, diagnosis: Diagnosis, judge: Judge, clean: Judgement, labels: Tensor, settings: SweepSettings
    ) -> None:
        self.exact, self.fast, self.judge, self.clean, self.settings = (
            diagnosis.exact,
            diagnosis.fast,
            judge,
            clean,
            settings,
        )
        self.rows = (~clean.wrong).nonzero()[:, 0]
        self.images, self.labels = clean.images[self.rows], labels[self.rows]
        self.counts: Counter[str] = Counter()
        self._minimal: dict[str, Tensor] = {}

    @cached_property
    def gradient(self) -> Tensor:
        return cross_entropy(self.exact, self.labels).with_gradient(self.images)[1]

    def run(self, name: str, eps: float, seed: int) -> Judgement:
        tally = self.exact.model.tally
        judgement, zero_before = self.clean.copy(), int(tally.zero_gradients)
        if eps > 0 and len(self.rows):
            region = make_region(self.settings.norm_of(name), self.images, eps)
            generator = torch.Generator(self.images.device).manual_seed(seed)
            if name == "pgd":
                found = pgd(
                    cross_entropy(self.fast, self.labels), region.start(generator), region, self.settings.steps_of(name)
                )
                judgement[self.rows] = self._extended(found, region)
            elif name.startswith("apgd"):
                judgement[self.rows] = self._apgd(name, region, generator)
            else:
                judgement[self.rows] = self.judge(self._images(name, region, generator, seed), region, self.labels)
        if not judgement.wrong.all():  # where every image broke all the same, a zero gradient hid nothing
            self.counts["stalled_steps"] += int(tally.zero_gradients) - zero_before
        return judgement

    def _images(self, name: str, region: Region, generator: torch.Generator, seed: int) -> Tensor:
        if name == "square":
            return square(margin(self.exact, self.labels), region, generator).images
        if not is_library(name):
            return one_step(self.gradient, region)
        attack = LibraryAttack(name, self.settings.steps_of(name), self.settings.attack_settings.get(name, {}))
        if attack.needs_eps:
            return attack(self.exact, region, self.labels, seed)
        if name not in self._minimal:
            self._minimal[name] = attack(self.exact, region, self.labels, seed)
        return region.project(self._minimal[name])

    def _extended(self, found: Found, region: Region) -> Judgement:
        """Give more steps to survivors whose loss was still rising fast enough to break them. Those that a stand-in
        leaves too close to call end on the model itself."""
        judgement = self.judge(found.images, region, self.labels)
        near_miss = _NEAR_MISS * self.exact.spread / self.exact.temperature
        rising = ~judgement.wrong & (found.value + 2 * found.late_gain > -near_miss) & (found.late_gain > 0)
        self.counts["stepped"] += len(region)
        if len(rows := rising.nonzero()[:, 0]):
            region, labels = region[rows], self.labels[rows]
            longer = apgd(margin(self.fast, labels), found.images[rows], region, _EXTRA_STEPS)
            if self.fast is not self.exact and (close := longer.value.abs() < 2 * near_miss).any():
                exact = margin(self.exact, labels[close])
                longer.images[close] = pgd(exact, longer.images[close], region[close], _EXACT_STEPS, _EXACT_STEP).images
            again = self.judge(longer.images, region, labels)
            judgement[rows[again.wrong]] = again[again.wrong]
            self.counts["broken_by_more_steps"] += int(again.wrong.sum())
        return judgement

    def _apgd(self, name: str, region: Region, generator: torch.Generator) -> Judgement:
        """Cross-entropy, then DLR, then targeted DLR, each on the survivors of the last."""
        view, objectives = self.fast, []
        if name in ("apgd", "apgd-ce"):
            objectives.append(cross_entropy(view, self.labels))
        if name in ("apgd", "apgd-dlr"):
            objectives.append(dlr(view, self.labels))
        if name in ("apgd", "apgd-t"):
            ahead = leads(view.evidence(self.images), self.labels)
            rivals = top_rivals(ahead, _TARGETS)
            objectives += [dlr(view, self.labels, targets) for targets in rivals.unbind(1)]
        steps = self.settings.steps_of(name)
        judgement = self._extended(apgd(objectives[0], region.start(generator), region, steps), region)
        for objective in objectives[1:]:
            if len(rows := (~judgement.wrong).nonzero()[:, 0]):
                found = apgd(objective[rows], region[rows].start(generator), region[rows], steps)
                judgement[rows] = self.judge(found.images, region[rows], self.labels[rows])
        return judgement
