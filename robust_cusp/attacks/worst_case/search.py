"""One scheduler for the whole sweep.

An image that breaks at one epsilon is broken at every larger one, and one that withstands an attack is taken to
withstand it at every smaller one. So each image walks down the grid, and needs costly attacks at one epsilon only.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from robust_cusp.attacks.black_box import search as from_outside
from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.budget import pairs_at_once
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.task import Task
from robust_cusp.attacks.worst_case.frontier import Frontier
from robust_cusp.attacks.worst_case.stages import Stage, stages, unbudgeted, widened
from robust_cusp.runtime.progress import Advance, unwatched
from robust_cusp.threats.region import Region, per_image

# A run on fewer images than this probes its costly stages as if it had so many, unless they are large.
_FEWEST_BUDGETED, _BUDGETED_VALUES = 50, 2_000_000


def worst_case(
    diagnosis: Diagnosis,
    judge: Judge,
    breaks: BreakRecord,
    effort: str,
    generator: torch.Generator,
    advance: Advance = unwatched,
    share: float = 1.0,
    audited: Callable[[Frontier], Tensor] | None = None,
) -> Frontier:
    """Fill `breaks` with each image's smallest breaking epsilon. These are that `share` of the run's images.
    `advance` receives shares that add up to 1. `audited` marks the survivors whose gradient fails its tests."""
    frontier = Frontier(diagnosis, judge, breaks, generator)
    fewest = min(_FEWEST_BUDGETED, _BUDGETED_VALUES / frontier.point[0].numel())
    usual = stages(effort, diagnosis, max(len(breaks.labels), share * fewest), breaks.threat)
    tried = torch.zeros(len(usual), *frontier.leads.shape, dtype=torch.bool, device=breaks.labels.device)
    furthest = 0

    def follow(plan: list[Stage], among: Tensor) -> None:
        nonlocal furthest
        while (work := _cheapest_work(plan, tried, frontier, among)) is not None:
            position, rows, rivals = work
            stage, gaps = plan[position], frontier.gaps(rows, rivals)
            for images in stage.attempts(frontier, rows, rivals):
                frontier.record(rows, images, stage.name)
            tried[position, rows, rivals if stage.rivals else slice(None)] = True
            if stage.budget:
                left = frontier.gaps(rows, rivals if stage.rivals else frontier.leads.argmax(1)[rows])
                # How far an image without a gradient comes says nothing about those that have one.
                telling = ~(frontier.stuck[rows] & (stage.gradient_free and not diagnosis.doubted))
                if telling.any():
                    stage.budget.record(gaps[telling], left[telling])
            broken = rows[~frontier.unbroken(rows)].unique()
            frontier.step_down(broken)
            tried[:, broken] = False
            advance(max(0, position - furthest) / len(plan))
            furthest = max(furthest, position)

    # Doubt only adds to the usual search, so a run that starts again under doubt finds every break again.
    follow(usual, everyone := torch.ones_like(frontier.open))
    if diagnosis.doubted:
        follow(widened(usual), everyone)
    failed = audited(frontier) if audited else ~everyone
    if diagnosis.questioned and not diagnosis.doubted:
        frontier.suspects = failed | frontier.stuck | frontier.beaten | _among(breaks.clean.images, diagnosis.suspects)
        follow(unbudgeted(usual), frontier.suspects)
    advance(1 - furthest / len(usual))
    return frontier


def _among(images: Tensor, some: Tensor | None) -> Tensor:
    found = torch.zeros(len(images), dtype=torch.bool, device=images.device)
    for image in () if some is None else some:
        found |= (images == image).flatten(1).all(dim=1)
    return found


def _cheapest_work(
    plan: list[Stage], tried: Tensor, frontier: Frontier, among: Tensor
) -> tuple[int, Tensor, Tensor] | None:
    """A stage's position, and the pairs of image and rival class that it is sent: the closest, if they are many."""
    if not len(waiting := (frontier.open & among).nonzero()[:, 0]):
        return None
    ranked = frontier.rivals(waiting, max(stage.rivals or 1 for stage in plan))
    for position, stage in enumerate(plan):
        rivals = ranked[:, : stage.rivals or 1]
        places, ranks = (~tried[position, waiting[:, None], rivals]).nonzero(as_tuple=True)
        if not len(places):
            continue
        rows, rivals = waiting[places], rivals[places, ranks]
        sent = ((gaps := frontier.gaps(rows, rivals)) < torch.inf) | (ranks == 0)
        if stage.budget:
            sent &= stage.budget.admit(gaps) | (frontier.stuck[rows] & stage.gradient_free) | (ranks < stage.assured)
        if len(places := sent.nonzero()[:, 0]):
            places = places[gaps[places].argsort(stable=True)[: pairs_at_once(frontier.point)]]
            return position, rows[places], rivals[places]
    return None


def run(task: Task, region: Region) -> Tensor:
    """At one epsilon. Each survivor gives its closest try."""
    if task.threat.kind == "poses":
        return from_outside.run(task, region)
    clean = task.judge.read(region.centre, task.labels)
    breaks = BreakRecord(clean, task.labels, task.threat, [task.eps])
    frontier = worst_case(task.diagnosis, task.judge, breaks, task.effort, task.generator)
    return breaks.best.images.where(per_image(breaks.level == 0), frontier.point)
