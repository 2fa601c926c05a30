"""One scheduler for the whole sweep.

An image that breaks at one epsilon is broken at every larger one, and one that withstands an attack is taken to
withstand it at every smaller one. So each image walks down the grid, and needs costly attacks at one epsilon only.
"""

import torch
from torch import Tensor

from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.task import Task
from robust_cusp.attacks.worst_case.frontier import Frontier
from robust_cusp.attacks.worst_case.stages import Stage, stages, widened
from robust_cusp.runtime.progress import Advance, unwatched
from robust_cusp.threats.region import Region, per_image
from robust_cusp.threats.registry import THREATS


def worst_case(
    diagnosis: Diagnosis,
    judge: Judge,
    breaks: BreakRecord,
    effort: str,
    generator: torch.Generator,
    advance: Advance = unwatched,
) -> Frontier:
    """Fill `breaks` with each image's smallest breaking epsilon. `advance` receives shares that add up to 1."""
    frontier = Frontier(diagnosis.exact.scale_free(), judge, breaks, generator)
    usual = stages(effort, diagnosis, len(breaks.labels))
    tried = torch.zeros(len(usual), len(breaks.labels), dtype=torch.bool, device=breaks.labels.device)
    furthest = 0
    # Doubt only adds to the usual search, so a run that starts again under doubt finds every break again.
    for in_doubt in sorted({False, diagnosis.doubted}):
        plan = widened(usual) if in_doubt else usual
        while (work := _cheapest_work(plan, tried, frontier)) is not None:
            position, rows = work
            stage, gaps = plan[position], frontier.gaps(rows)
            for group, images in stage.attempts(frontier, rows):
                frontier.record(group, images, stage.name)
            if stage.budget:
                stage.budget.record(gaps, frontier.gaps(rows))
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
        if stage.budget and len(rows):
            rows = rows[stage.budget.admit(frontier.gaps(rows)) | (frontier.stuck[rows] & stage.gradient_free)]
        if len(rows):
            return position, rows
    return None


def run(task: Task, region: Region) -> Tensor:
    """At one epsilon. Each survivor gives its closest try."""
    clean = task.judge.read(region.centre, task.labels)
    breaks = BreakRecord(clean, task.labels, THREATS[task.threat], [task.eps])
    frontier = worst_case(task.diagnosis, task.judge, breaks, task.effort, task.generator)
    return breaks.best.images.where(per_image(breaks.level == 0), frontier.point)
