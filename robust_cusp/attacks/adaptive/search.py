"""Running the adaptive attack's stages."""

import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.stages import stages
from robust_cusp.attacks.adaptive.state import Evasion
from robust_cusp.attacks.gradient.pgd import pgd
from robust_cusp.attacks.judge import Judgement
from robust_cusp.attacks.objectives import cross_entropy
from robust_cusp.attacks.task import Task
from robust_cusp.threats.region import Region, per_image


def evade(state: Evasion, region: Region, seeds: list[Judgement], effort: str, wanted: Tensor) -> Judgement:
    """Call it with growing regions. Only `wanted` images are attacked, but no result is weaker than any of the `seeds`,
    or than an earlier one."""
    state.enter(region, seeds, wanted)
    for stage in stages(effort, region) if (wanted & (region.eps > 0)).any() else ():
        for rows in stage.sent(state):
            if len(rows):
                stage.attempt(state, rows)
    return state.best


def run(task: Task, region: Region) -> Tensor:
    """At one epsilon. Each survivor gives its closest try."""
    assert task.detector is not None
    clean = task.judge.read(region.centre, task.labels)
    state = Evasion(task.diagnosis, task.judge, task.detector, clean, task.labels, task.generator)
    seeds = [clean]
    if task.threat.follows_gradients:
        plain = pgd(cross_entropy(task.fast, task.labels), region.start(task.generator), region, task.steps)
        seeds = [task.judge(plain.images, region, task.labels)]
    best = evade(state, region, seeds, task.effort, wanted=torch.ones_like(clean.wrong))
    return best.images.where(per_image(best.wrong), state.point)
