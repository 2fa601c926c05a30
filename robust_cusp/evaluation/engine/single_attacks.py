"""The attacks that treat each epsilon separately. Their results are raw: nothing is carried upward."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.gradient.annealed import annealed
from robust_cusp.attacks.judge import Judge, Judgement
from robust_cusp.attacks.objectives import cross_entropy, margin
from robust_cusp.attacks.registry import Attack
from robust_cusp.attacks.task import Task
from robust_cusp.data.split import Split
from robust_cusp.evaluation.preparation.subjects import Subject
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.threats.region import Region

_EXTRA_STEPS = 6
# In units of the typical logit spread: what bf16 rounding in the search can hide.
_NEAR_MISS = 0.005


class SingleAttacks:
    """Attacks the images of one chunk that are right when clean; the others count as wrong already."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        judge: Judge,
        clean: Judgement,
        split: Split,
        settings: SweepSettings,
        subject: Subject,
    ) -> None:
        self.diagnosis, self.judge, self.clean, self.settings = diagnosis, judge, clean, settings
        self.rows = (~clean.wrong).nonzero()[:, 0]
        right = split[self.rows.cpu().numpy()]
        self.images, self.positions = clean.images[self.rows], right.positions
        self.labels, self.threat = subject.goals(right), subject.threat
        self.counts: Counter[str] = Counter()
        self._stalled = torch.zeros_like(clean.wrong)
        self._shared: dict[str, Tensor] = {}

    def run(self, attack: Attack, eps: float, seed: int, wanted: Tensor | None = None) -> Judgement:
        """`wanted` picks some of the chunk's images, for an attack that shares no work among epsilons."""
        some = slice(None) if wanted is None else wanted[self.rows].nonzero()[:, 0]
        rows, labels = self.rows[some], self.labels[some]
        settings, tally = self.settings, self.judge.model.tally
        judgement, zero_before = self.clean.copy(), int(tally.zero_gradients)
        if eps > 0 and len(rows):
            threat, own = self.threat(attack.threat_in(settings.norm)), settings.attack_settings.get(attack.name, {})
            task = Task(
                *(attack.name, threat, eps, self.diagnosis, self.judge, labels, seed),
                steps=settings.steps_of(attack),
                settings=own,
                positions=self.positions if wanted is None else None,
                shared=self._shared,
            )
            found = attack.function(task, region := threat.around(self.images[some], eps))
            if isinstance(found, Found):
                judgement[rows] = self._extended(found, region, labels)
            else:
                judgement[rows] = self.judge(found, region, labels)
                if attack.is_users and eps == settings.eps[-1]:
                    self.counts["outside-the-threat"] += int((~region.contains(found)).sum())
                    self.counts["far_outside"] += int((region.distance(found) > 2 * eps).sum())
        # Where every image broke all the same, a zero gradient hid nothing.
        if (stalled := int(tally.zero_gradients) - zero_before) and (left := ~judgement.wrong[rows]).any():
            self.counts["stalled_steps"] += stalled
            self._note_stalled(rows[left], judgement.images[rows[left]], labels[left])
        return judgement

    def _note_stalled(self, rows: Tensor, attacked: Tensor, labels: Tensor) -> None:
        """The survivors that have no gradient where the attack began or ended."""
        objective = cross_entropy(self.diagnosis.exact, labels)
        for images in (self.clean.images[rows], attacked):
            self._stalled[rows] |= ~objective.with_gradient(images)[1].flatten(1).any(dim=1)
        self.counts["stalled_images"] = int(self._stalled.sum())

    def _extended(self, found: Found, region: Region, labels: Tensor) -> Judgement:
        """Give more steps to survivors whose loss was still rising fast enough to break them. Those that then
        come closer still, or too close for a fast copy to call, end on the model itself."""
        exact, fast = self.diagnosis.exact, self.diagnosis.fast
        judgement = self.judge(found.images, region, labels)
        near_miss = _NEAR_MISS * exact.spread / exact.temperature
        rising = ~judgement.wrong & (found.value + 2 * found.late_gain > -near_miss) & (found.late_gain > 0)
        self.counts["stepped"] += len(region)
        rows, start, before = rising.nonzero()[:, 0], found.images[rising], found.value[rising]
        # Past the boundary by more than the copy's rounding.
        for view, first_step in ((replace(fast, noise=max(fast.noise, _NEAR_MISS)), 1.0), (exact, 0.4)):
            if len(rows):
                longer = annealed(margin(view, labels[rows]), start, region[rows], _EXTRA_STEPS, first_step)
                again = self.judge(longer.images, region[rows], labels[rows])
                judgement[rows[again.wrong]] = again[again.wrong]
                self.counts["broken_by_more_steps"] += int(again.wrong.sum())
                close = ~again.wrong & (longer.value + (longer.value - before).clamp_min(0) / 2 > -2 * near_miss)
                rows, start, before = rows[close], longer.images[close], longer.value[close]
        return judgement
