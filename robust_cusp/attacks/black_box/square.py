"""Square Attack (Andriushchenko, Croce, Flammarion and Hein): random search that needs no gradient."""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.oracle import Questions
from robust_cusp.attacks.found import Found, still_open
from robust_cusp.attacks.objectives import Objective, margin
from robust_cusp.attacks.task import Task
from robust_cusp.threats.region import Region

FIRST_AREA = 0.8
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_QUERIES_BETWEEN_WAITS = 16


def square(
    objective: Objective | Questions,
    region: Region,
    generator: torch.Generator,
    queries: int = 5000,
    start: Tensor | None = None,
    first_query: int = 0,
    patience: int | None = None,
) -> Found:
    """Change a square of each image, keep the change if the value rises, and stop an image when it succeeds.

    A search from a good `start` should begin with small squares, that is, at a late `first_query`. Once in
    `patience` queries it gives up the images whose value is not on course to reach 0.
    """
    images = region.square_start(generator) if start is None else start
    found = Found.at(images, objective(images))
    rows, first_value = torch.arange(len(images), device=images.device), found.value.clone()
    height, width = images.shape[2:]
    for query in range(queries):
        kept = still_open(found, rows, query, _QUERIES_BETWEEN_WAITS)
        if patience and query and query % patience == 0:
            on_course = torch.lerp(first_value, found.value, queries / query) > 0
            kept = (on_course & ~found.success)[rows].nonzero()[:, 0]
        if kept is not None:
            if not len(kept):
                break
            rows, objective, region = rows[kept], objective[kept], region[kept]
        area = FIRST_AREA / 2 ** bisect_left(HALVINGS, first_query + query) * height * width
        side = min(max(round(math.sqrt(area)), 1), height, width)
        proposal = region.square_proposal(found.images[rows], side, generator)
        found.keep_better(proposal, objective(proposal), rows)
    return found


def run(task: Task, region: Region) -> Tensor:
    return square(margin(task.exact, task.labels), region, task.generator).images
