"""Each image's smallest breaking epsilon so far, whichever attack found it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.judge import Judgement
from robust_cusp.threats.region import Region
from robust_cusp.threats.registry import Threat


class BreakRecord:
    """A break at one epsilon holds at every larger one, so a curve read from here never rises."""

    def __init__(self, clean: Judgement, labels: Tensor, threat: Threat, epsilons: Sequence[float]) -> None:
        self.clean, self.labels, self.threat = clean, labels, threat
        self.grid = torch.tensor(epsilons, dtype=torch.float32, device=labels.device)
        self.best = clean.copy()
        self.level = torch.where(clean.wrong, 0, len(epsilons))
        """The position in the grid of the smallest breaking epsilon; past its end for a survivor."""
        self.broken_by = np.array(["clean" if wrong else None for wrong in clean.wrong.tolist()], dtype=object)

    def region(self, rows: Tensor, levels: Tensor | int) -> Region:
        return self.threat.around(self.clean.images[rows], self.grid[levels])

    def offer(self, rows: Tensor, judgement: Judgement, attack: str) -> Tensor:
        """Record the wrong images that are closer than any before. Returns where they were."""
        distance = self.region(rows, 0).distance(judgement.images)
        level = torch.searchsorted(Region.reach(self.grid), distance)
        closer = judgement.wrong & (level < self.level[rows])
        self.best[rows[closer]], self.level[rows[closer]] = judgement[closer], level[closer]
        self.broken_by[rows[closer].cpu().numpy()] = attack
        return closer

    def at(self, level: int) -> Judgement:
        """The worst case at one epsilon; survivors keep their clean image."""
        judgement, broken = self.clean.copy(), self.level <= level
        judgement[broken] = self.best[broken]
        return judgement
