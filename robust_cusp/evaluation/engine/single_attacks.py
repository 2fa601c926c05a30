"""The attacks that treat each epsilon separately. Their results are raw: nothing is carried upward."""

from collections import Counter

import torch
from torch import Tensor

from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.gradient.apgd import apgd
from robust_cusp.attacks.gradient.pgd import pgd
from robust_cusp.attacks.judge import Judge, Judgement
from robust_cusp.attacks.objectives import margin
from robust_cusp.attacks.registry import Attack
from robust_cusp.attacks.task import Task
from robust_cusp.data.split import Split
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.threats.region import Region
from robust_cusp.threats.registry import THREATS

_EXTRA_STEPS = 20
# In units of the typical logit spread: what bf16 rounding in the search can hide.
_NEAR_MISS = 0.005
_EXACT_STEPS, _EXACT_STEP = 4, 0.125


class SingleAttacks:
    """Attacks the images of one chunk that are right when clean; the others count as wrong already."""

    def __init__(
        self, diagnosis: Diagnosis, judge: Judge, clean: Judgement, split: Split, settings: SweepSettings
    ) -> None:
        self.diagnosis, self.judge, self.clean, self.settings = diagnosis, judge, clean, settings
        self.rows = (~clean.wrong).nonzero()[:, 0]
        right = split[self.rows.cpu().numpy()]
        self.images, self.positions = clean.images[self.rows], right.positions
        self.labels = torch.from_numpy(right.labels).to(self.rows.device)
        self.counts: Counter[str] = Counter()
        self._shared: dict[str, Tensor] = {}

    def run(self, attack: Attack, eps: float, seed: int) -> Judgement:
        settings, tally = self.settings, self.judge.model.tally
        judgement, zero_before = self.clean.copy(), int(tally.zero_gradients)
        if eps > 0 and len(self.rows):
            threat, own = attack.threat_in(settings.norm), settings.attack_settings.get(attack.name, {})
            task = Task(
                *(attack.name, threat, eps, self.diagnosis, self.judge, self.labels, seed),
                steps=settings.steps_of(attack),
                settings=own,
                positions=self.positions,
                shared=self._shared,
            )
            found = attack.function(task, region := THREATS[threat].around(self.images, eps))
            if isinstance(found, Found):
                judgement[self.rows] = self._extended(found, region, eps)
            else:
                judgement[self.rows] = self.judge(found, region, self.labels)
                if attack.is_users and eps == settings.eps[-1]:
                    self.counts["outside-the-threat"] += int((~region.contains(found)).sum())
                    self.counts["far_outside"] += int((region.distance(found) > 2 * eps).sum())
        if not judgement.wrong.all():  # where every image broke all the same, a zero gradient hid nothing
            self.counts["stalled_steps"] += int(tally.zero_gradients) - zero_before
        return judgement

    def _extended(self, found: Found, region: Region, eps: float) -> Judgement:
        """Give more steps to survivors whose loss was still rising fast enough to break them. Those that a fast copy
        leaves too close to call end on the model itself."""
        exact, fast = self.diagnosis.exact, self.diagnosis.fast
        judgement = self.judge(found.images, region, self.labels)
        near_miss = _NEAR_MISS * exact.spread / exact.temperature
        rising = ~judgement.wrong & (found.value + 2 * found.late_gain > -near_miss) & (found.late_gain > 0)
        self.counts["stepped"] += len(region)
        if len(rows := rising.nonzero()[:, 0]):
            region, labels = region[rows], self.labels[rows]
            longer = apgd(margin(fast, labels), found.images[rows], region, _EXTRA_STEPS)
            if fast is not exact and (close := longer.value.abs() < 2 * near_miss).any():
                objective, start = margin(exact, labels[close]), longer.images[close]
                longer.images[close] = pgd(objective, start, region[close], _EXACT_STEPS, _EXACT_STEP * eps).images
            again = self.judge(longer.images, region, labels)
            judgement[rows[again.wrong]] = again[again.wrong]
            self.counts["broken_by_more_steps"] += int(again.wrong.sum())
        return judgement
