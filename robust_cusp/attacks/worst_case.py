"""One scheduler for the whole sweep.

An image that breaks at one epsilon is broken at every larger one, and one that withstands an attack is taken to
withstand it at every smaller one. So each image walks down the grid, and needs the dear attacks at one epsilon only.
"""

import torch
from torch import Tensor

from robust_cusp.attacks.diagnosis import Diagnosis
from robust_cusp.attacks.frontier import Frontier
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.ledger import Ledger
from robust_cusp.attacks.stages import Stage, stages, widened
from robust_cusp.progress import Advance, unwatched


def worst_case(
    diagnosis: Diagnosis,
    judge: Judge,
    ledger: Ledger,
    effort: str,
    generator: torch.Generator,
    advance: Advance = unwatched,
) -> Frontier:
    """Fill the ledger with each image's smallest breaking epsilon. `advance` receives shares that add up to 1."""
    frontier = Frontier(diagnosis.exact.scale_free(), judge, ledger, generator)
    usual = stages(effort, diagnosis, len(ledger.labels))
    tried = torch.zeros(len(usual), len(ledger.labels), dtype=torch.bool, device=ledger.labels.device)
    furthest = 0
    # Doubt only adds to the usual search, so a run that starts again under doubt finds every break again.
    for in_doubt in sorted({False, diagnosis.doubted}):
        plan = widened(usual) if in_doubt else usual
        while (work := _cheapest_work(plan, tried, frontier)) is not None:
            position, rows = work
            stage, gaps = plan[position], frontier.gaps(rows)
            for group, images in stage.attempts(frontier, rows):
                frontier.record(group, images, stage.name)
            if stage.ration:
                stage.ration.record(gaps, frontier.gaps(rows))
            tried[position, rows] = True
            broken = rows[~frontier.unbroken(rows)]
            frontier.step_down(broken)
            tried[:, broken] = False
            advance(max(0, position - furthest) / len(plan))
            furthest = max(furthest, position)
    advance(1 - furthest / len(usual))
    return frontier


def _cheapest_work(plan: list[Stage], tried: Tensor, frontier: Frontier) -> tuple[int, Tensor] | None:
    for position, stage in enumerate(plan):
        rows = (frontier.open & ~tried[position]).nonzero()[:, 0]
        if stage.ration and len(rows):
            rows = rows[stage.ration.admit(frontier.gaps(rows)) | (frontier.stuck[rows] & stage.gradient_free)]
        if len(rows):
            return position, rows
    return None
