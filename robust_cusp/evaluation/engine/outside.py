"""Attacking a chunk from outside: as a black box's worst case, or to show what an outsider can do."""

from collections import Counter
from dataclasses import replace

import torch

from robust_cusp.attacks.black_box.oracle import Oracle
from robust_cusp.attacks.black_box.scheduler import Goal
from robust_cusp.attacks.black_box.search import SCHEDULERS, UNLIMITED
from robust_cusp.attacks.judge import Judge
from robust_cusp.attacks.registry import ATTACKS, REPLAY, WORST_CASE
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.evaluation.preparation.preflight import first_images
from robust_cusp.runtime.progress import Advance

_DONORS = 64


def search_from_outside(
    plan: Plan, name: str, goals: list[Goal], rows: slice, generator: torch.Generator, advance: Advance
) -> Counter[str]:
    subject, settings, count = plan.subject, plan.settings, rows.stop - rows.start
    model, later, held_back = subject.model, len(subject.split) - rows.stop, 0
    if model.meter:
        # For each image: the evidence, the other attacks' results, and the other models' attacked images.
        afterwards = settings.review + len(settings.eps) * (len(plan.singles) + min(plan.rivals, 1) * 2)
        share = model.meter.left * count // (count + later)
        allowance = max(0, share - min(count * afterwards * model.judged_draws, share // 2))
        allowance //= 1 + any(attack.name != REPLAY for attack in plan.singles)
        held_back = (model.meter.left - allowance) // 2
    elif name == WORST_CASE:
        allowance = UNLIMITED * count
    else:
        model, allowance = replace(model, access=ATTACKS[name].access), (settings.query_limit - 1) * count
    oracle = Oracle(model, max(allowance, 1), held_back, advance)
    # One chunk of sorted data holds a single class.
    donors = subject.split.stratified(_DONORS, settings.seed)
    images = first_images(donors, model.device, _DONORS)
    answers = subject.predictions[subject.split.positions.searchsorted(donors.positions[: len(images)])]
    known = images, torch.from_numpy(answers).to(model.device)
    search, judge = SCHEDULERS[goals[0].breaks.threat.kind], Judge(subject.model, subject.scores)
    scheduler = search(oracle, judge, goals, plan.diagnosis.of_target or known, generator, settings.effort)
    scheduler.run(plan.diagnosis.surrogates)
    advance(1 - oracle.used / oracle.allowance)
    if model.meter:
        scheduler.counts.update(_progress(goals[0], oracle))
    return scheduler.counts


def _progress(goal: Goal, oracle: Oracle) -> dict[str, int]:
    """What shows whether the search ended too soon: its queries, and for each epsilon the breaks in their second half
    and the survivors."""
    halfway = 1 + oracle.allowance / len(goal.found_after) / 2
    late, standing = (goal.found_after > halfway).sum(dim=0), goal.found_after.isnan().sum(dim=0)
    counts = {"search queries": oracle.allowance}
    for level in range(goal.lowest, len(late)):
        counts |= {f"late breaks {level}": int(late[level]), f"survivors {level}": int(standing[level])}
    return counts
