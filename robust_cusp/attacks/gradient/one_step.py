"""FGSM and FGM."""

from torch import Tensor

from robust_cusp.attacks.objectives import cross_entropy
from robust_cusp.attacks.task import Task
from robust_cusp.threats.region import Region


def one_step(gradient: Tensor, region: Region) -> Tensor:
    """FGSM in an L-inf ball, FGM in an L2 one. The gradient is the clean image's, so one serves every epsilon."""
    return region.moved(region.centre, gradient, region.eps).clamp_(0, 1)


def run(task: Task, region: Region) -> Tensor:
    objective = cross_entropy(task.exact, task.labels)
    return one_step(task.once("clean gradient", lambda: objective.with_gradient(region.centre)[1]), region)
