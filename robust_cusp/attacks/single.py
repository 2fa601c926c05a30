"""The attacks that treat each epsilon separately, by name. Their results are raw: nothing is carried upward."""

from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from robust_cusp.attacks.apgd import apgd
from robust_cusp.attacks.balls import Ball, make_ball
from robust_cusp.attacks.diagnosis import Diagnosis
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.gradient import one_step, pgd
from robust_cusp.attacks.judge import Judge, Judgement
from robust_cusp.attacks.libraries import LibraryAttack
from robust_cusp.attacks.objectives import cross_entropy, dlr, leads, margin, top_rivals
from robust_cusp.attacks.square import square
from robust_cusp.settings import SweepSettings, is_library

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
        tally = self.exact.classifier.tally
        judgement, zero_before = self.clean.copy(), int(tally.zero_gradients)
        if eps > 0 and len(self.rows):
            ball = make_ball(self.settings.norm_of(name), self.images, eps)
            generator = torch.Generator(self.images.device).manual_seed(seed)
            if name == "pgd":
                found = pgd(
                    cross_entropy(self.fast, self.labels), ball.start(generator), ball, self.settings.steps_of(name)
                )
                judgement[self.rows] = self._extended(found, ball)
            elif name.startswith("apgd"):
                judgement[self.rows] = self._apgd(name, ball, generator)
            else:
                judgement[self.rows] = self.judge(self._images(name, ball, generator, seed), ball, self.labels)
        if not judgement.wrong.all():  # where every image broke all the same, a zero gradient hid nothing
            self.counts["stalled_steps"] += int(tally.zero_gradients) - zero_before
        return judgement

    def _images(self, name: str, ball: Ball, generator: torch.Generator, seed: int) -> Tensor:
        if name == "square":
            return square(margin(self.exact, self.labels), ball, generator).images
        if not is_library(name):
            return one_step(self.gradient, ball)
        attack = LibraryAttack(name, self.settings.steps_of(name), self.settings.attack_settings.get(name, {}))
        if attack.needs_eps:
            return attack(self.exact, ball, self.labels, seed)
        if name not in self._minimal:
            self._minimal[name] = attack(self.exact, ball, self.labels, seed)
        return ball.project(self._minimal[name])

    def _extended(self, found: Found, ball: Ball) -> Judgement:
        """Give more steps to survivors whose loss was still rising fast enough to break them. Those that a stand-in
        leaves too close to call end on the model itself."""
        judgement = self.judge(found.images, ball, self.labels)
        near_miss = _NEAR_MISS * self.exact.spread / self.exact.temperature
        rising = ~judgement.wrong & (found.value + 2 * found.late_gain > -near_miss) & (found.late_gain > 0)
        self.counts["stepped"] += len(ball)
        if len(rows := rising.nonzero()[:, 0]):
            ball, labels = ball[rows], self.labels[rows]
            longer = apgd(margin(self.fast, labels), found.images[rows], ball, _EXTRA_STEPS)
            if self.fast is not self.exact and (close := longer.value.abs() < 2 * near_miss).any():
                exact = margin(self.exact, labels[close])
                longer.images[close] = pgd(exact, longer.images[close], ball[close], _EXACT_STEPS, _EXACT_STEP).images
            again = self.judge(longer.images, ball, labels)
            judgement[rows[again.wrong]] = again[again.wrong]
            self.counts["broken_by_more_steps"] += int(again.wrong.sum())
        return judgement

    def _apgd(self, name: str, ball: Ball, generator: torch.Generator) -> Judgement:
        """Cross-entropy, then DLR, then targeted DLR, each on the survivors of the last."""
        search, objectives = self.fast, []
        if name in ("apgd", "apgd-ce"):
            objectives.append(cross_entropy(search, self.labels))
        if name in ("apgd", "apgd-dlr"):
            objectives.append(dlr(search, self.labels))
        if name in ("apgd", "apgd-t"):
            ahead = leads(search.evidence(self.images), self.labels)
            rivals = top_rivals(ahead, _TARGETS)
            objectives += [dlr(search, self.labels, targets) for targets in rivals.unbind(1)]
        steps = self.settings.steps_of(name)
        judgement = self._extended(apgd(objectives[0], ball.start(generator), ball, steps), ball)
        for objective in objectives[1:]:
            if len(rows := (~judgement.wrong).nonzero()[:, 0]):
                found = apgd(objective[rows], ball[rows].start(generator), ball[rows], steps)
                judgement[rows] = self.judge(found.images, ball[rows], self.labels[rows])
        return judgement
