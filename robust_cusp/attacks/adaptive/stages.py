"""The adaptive attack's stages in order, each with the images that it is sent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.attempts import (
    blend,
    imitate,
    measure,
    other_classes,
    other_poses,
    random_search,
    round_to_8_bits,
    selective_steps,
    small_steps,
)
from robust_cusp.attacks.adaptive.state import Evasion
from robust_cusp.attacks.budget import Budget
from robust_cusp.attacks.checks.audit import audit_score, leaping
from robust_cusp.threats.region import Region
from robust_cusp.threats.spatial import Poses

Groups = Iterator[Tensor]
"""Rows. Each group is attacked before the next is chosen."""
FOLLOWING, _FOLLOWING_STEPS = "following", 6
"""The effort at an epsilon just above one that had the whole search."""
_NEARLY = 0.05
_SAFETY = 2.0
_SEEMS_TO_HOLD, _CONFIRMING_QUERIES = 0.75, 500


@dataclass(frozen=True)
class Stage:
    attempt: Callable[[Evasion, Tensor], None]
    sent: Callable[[Evasion], Groups]


@dataclass(frozen=True)
class _Effort:
    steps: int
    rivals: int
    retried_rivals: int
    long_steps: int
    queries: int
    probes: int
    rounds: int
    idle_rounds: int

    def rivals_and_blend(self, sent: Callable[[Evasion], Groups]) -> list[Stage]:
        toward_rivals = partial(other_classes, rivals=self.rivals, retried=self.retried_rivals, steps=self.steps)
        return [Stage(toward_rivals, sent), Stage(partial(blend, steps=self.long_steps), sent)]


_EFFORTS = {
    "quick": _Effort(10, rivals=3, retried_rivals=1, long_steps=15, queries=500, probes=4, rounds=3, idle_rounds=1),
    "standard": _Effort(15, 9, retried_rivals=2, long_steps=30, queries=2000, probes=8, rounds=12, idle_rounds=2),
    "thorough": _Effort(50, 20, retried_rivals=5, long_steps=100, queries=5000, probes=32, rounds=24, idle_rounds=4),
}


def stages(effort_name: str, region: Region) -> list[Stage]:
    if isinstance(region, Poses):
        return [Stage(partial(other_poses, effort="quick" if effort_name == FOLLOWING else effort_name), _wanted)]
    if effort_name == FOLLOWING:
        return [Stage(partial(selective_steps, steps=_FOLLOWING_STEPS), _flagged)]
    effort, thorough = _EFFORTS[effort_name], _EFFORTS["thorough"]
    steps, long_steps, probes = effort.steps, effort.long_steps, effort.probes
    confirming = thorough.rivals_and_blend(partial(_if_it_seems_to_hold, probes=thorough.probes))
    return [
        Stage(measure, _still_right),
        Stage(partial(selective_steps, steps=steps), partial(_by_budget, probes=2 * probes)),
        Stage(partial(selective_steps, steps=steps // 3), _unflagged_above_the_floor),
        *effort.rivals_and_blend(partial(_by_budget, probes=probes)),
        Stage(partial(blend, steps=3 * long_steps), _nearly_there),
        Stage(partial(imitate, steps=steps, blended_steps=long_steps), _flagged),
        Stage(partial(small_steps, steps=long_steps, rounds=effort.rounds, idle_rounds=effort.idle_rounds), _flagged),
        Stage(round_to_8_bits, _flagged),
        *(confirming if effort is not thorough else []),
        # For low scores that no gradient leads to.
        Stage(
            partial(random_search, queries=_CONFIRMING_QUERIES),
            partial(_if_it_seems_to_hold, probes=probes, fewest=probes),
        ),
        Stage(partial(blend, steps=3 * long_steps, queries=effort.queries), partial(_misled, probes=probes)),
        Stage(partial(random_search, queries=effort.queries), partial(_in_doubt, probes=probes)),
    ]


def _wanted(state: Evasion) -> Groups:
    yield state.everyone[state.wanted & ~state.under_the_floor]


def _still_right(state: Evasion) -> Groups:
    yield state.everyone[~state.best.wrong & state.wanted]


def _unflagged_above_the_floor(state: Evasion) -> Groups:
    """These only need their score pressed down, which takes fewer steps."""
    yield state.everyone[state.at_first[0] & ~state.at_first[1] & state.wanted]


def _flagged(state: Evasion) -> Groups:
    yield state.flagged()


def _nearly_there(state: Evasion) -> Groups:
    yield state.everyone[(state.gaps() > 0) & (state.gaps() < _NEARLY)]


def _by_budget(state: Evasion, probes: int) -> Groups:
    """Every flagged image, and those that nothing has broken while there is hope for them."""
    budget, waiting = Budget(probes, _SAFETY), state.everyone[state.gaps() > 0]
    while len(waiting):
        gaps, unbroken = state.gaps()[waiting], ~state.best.wrong[waiting]
        admitted = ~unbroken
        admitted[unbroken] = budget.admit(gaps[unbroken])
        if not admitted.any():
            break
        yield waiting[admitted]
        if (probed := admitted & unbroken).any():
            budget.record(gaps[probed], state.gaps()[waiting[probed]])
        waiting = waiting[~admitted]


def _if_it_seems_to_hold(state: Evasion, probes: int, fewest: int = 0) -> Groups:
    """Before a detector gets credit: the flagged images closest to the threshold, and more while any gets past it."""
    waiting = state.flagged()
    state.seemed_to_hold |= len(waiting) > _SEEMS_TO_HOLD * int(state.best.wrong.sum())
    if state.gated or (state.seemed_to_hold and len(waiting) >= fewest):
        waiting = waiting[state.gaps()[waiting].argsort(stable=True)]
        while len(rows := waiting[:probes]):
            yield rows
            if (state.gaps()[rows] > 0).all():
                return
            waiting, probes = waiting[probes:], 2 * probes


def _misled(state: Evasion, probes: int) -> Groups:
    """The flagged images that fail a self-check on the score, and so say little about the detector."""
    if not len(rows := state.flagged()):
        return
    view, score, images = state.exact, state.detector.score, state.best.images
    failures = audit_score(view, score, state.region[rows], images[rows], state.generator)
    # A leap that let other images slip by luck might have let these slip too.
    if len(slipped := state.everyone[state.unflagged & ~state.clean_wrong][:probes]):
        leaps = leaping(view, score, state.region[slipped], images[slipped], state.generator)
        failures["wrong-score-gradient"] |= (leaps.sum() > len(slipped) / 2) & ~failures["score-without-gradient"]
    state.counts.update({"audited": len(rows)} | {check: int(failed.sum()) for check, failed in failures.items()})
    state.misled = rows[torch.stack(list(failures.values())).any(dim=0)]
    yield state.misled


def _in_doubt(state: Evasion, probes: int) -> Groups:
    if state.doubted:
        yield from _by_budget(state, probes)
    else:
        rows = torch.cat([state.misled, state.suspects]).unique()
        yield rows[state.gaps()[rows] > 0]
