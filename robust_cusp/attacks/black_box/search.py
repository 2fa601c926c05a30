"""The search by queries that suits each kind of threat."""

from dataclasses import replace

from torch import Tensor

from robust_cusp.attacks.black_box.dense import DenseScheduler
from robust_cusp.attacks.black_box.oracle import Oracle
from robust_cusp.attacks.black_box.scheduler import Goal, Scheduler
from robust_cusp.attacks.black_box.sparse import SparseScheduler
from robust_cusp.attacks.black_box.spatial import PoseScheduler
from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.registry import ATTACKS, DEFAULT_QUERIES, WORST_CASE
from robust_cusp.attacks.task import Task
from robust_cusp.threats.region import Region, per_image

SCHEDULERS: dict[str, type[Scheduler]] = {"dense": DenseScheduler, "sparse": SparseScheduler, "poses": PoseScheduler}
UNLIMITED = 10**6
"""Queries for an image: more than a search that ends by itself makes."""


def run(task: Task, region: Region) -> Tensor:
    """At one epsilon, with no more than the attack's own access. Each survivor gives its closest try."""
    judge = Judge(replace(task.judge.model, access=ATTACKS[task.name].access))
    clean = judge.read(region.centre, task.labels)
    breaks = BreakRecord(clean, task.labels, task.threat, [task.eps])
    queries = UNLIMITED if task.name == WORST_CASE else task.settings.get("queries", DEFAULT_QUERIES)
    oracle, donors = Oracle(judge.model, (queries - 1) * len(region)), (clean.images, clean.prediction)
    scheduler = SCHEDULERS[task.threat.kind](oracle, judge, [Goal.of(breaks)], donors, task.generator, task.effort)
    scheduler.run([])
    return breaks.best.images.where(per_image(breaks.level == 0), scheduler.closest)
