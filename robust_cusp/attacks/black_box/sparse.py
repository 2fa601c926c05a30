"""The search by scores for large changes to few pixels: random search, in rounds that favour the close images."""

from collections.abc import Sequence

import torch

from robust_cusp.attacks.black_box.scheduler import Scheduler
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import per_image

_COARSE_QUERIES = 40
"""For so many an image trades much of its change at a time, and after that less and less."""
_PATIENCE = 600
"""After so many queries with no gain, it starts again."""


class SparseScheduler(Scheduler):
    def _search(self, surrogates: Sequence[View]) -> None:
        breaks = self.first.breaks
        self.closest = breaks.region(self.everyone, -1).square_start(self.generator)
        self._transfer(surrogates)
        value, level = torch.full((len(self.labels),), -torch.inf, device=self.labels.device), breaks.level + 1
        asked, idle, moved = (torch.zeros_like(self.everyone) for _ in range(3))
        best, turn = value.clone(), 0
        while len(rows := self.everyone[self.first.open]):
            turn += 1
            if turn > 5 * _COARSE_QUERIES and turn % 4:  # three turns in four go to the closer half
                rows = rows[best[rows].where(asked[rows] > _PATIENCE, torch.inf).argsort(descending=True, stable=True)]
                rows = rows[: -(-len(rows) // 2)]
            if not len(rows := self._affordable(rows, 1, until_left=len(self.goals) * (self.confirming + 1))):
                break
            region, is_new = self._frontier(rows), (level != breaks.level)[rows]
            is_stale = idle[rows] > _PATIENCE
            new, fresh = rows[is_new], rows[is_new | is_stale]
            value[fresh], asked[fresh], idle[fresh], best[new], level[new] = (
                -torch.inf,
                0,
                0,
                -torch.inf,
                breaks.level[new],
            )
            proposal = region.project(self.closest[rows]) if len(new) else self.closest[rows]
            proposal = (
                region.square_start(self.generator).where(per_image(is_stale), proposal) if is_stale.any() else proposal
            )
            stage = (asked[rows] / _COARSE_QUERIES + 1).log2().long().where(~(is_new | is_stale), -1)
            for halvings in (halvings for halvings in stage.unique().tolist() if halvings >= 0):
                side = max(1, round(min(proposal.shape[2:]) * 0.8 * 0.65**halvings))
                alike = stage == halvings
                proposal[alike] = region[alike].square_proposal(proposal[alike], side, self.generator)
            lead = self.oracle.leads(proposal, self.labels[rows])
            gains, holds = lead > value[rows], lead >= value[rows]
            moved[rows] += (lead != value[rows]) & value[rows].isfinite()
            idle[rows], asked[rows] = (idle[rows] + 1).where(~gains, 0), asked[rows] + 1
            self.closest[rows[holds]], value[rows[holds]] = proposal[holds], lead[holds]
            best[rows] = best[rows].maximum(lead)
            won = lead > 0
            self._offer(self.first, rows[won], proposal[won], region[won], "square", seen=True)
        self.counts["no-start"] = int((self._survivors & (moved == 0)).sum())
