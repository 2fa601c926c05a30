"""The ways to make images wrong and unflagged. Each records what it finds in the `Evasion`."""

from dataclasses import replace
from itertools import cycle, islice

import torch
from torch import Tensor

from robust_cusp.attacks.adaptive.objectives import blended, imitating, likeness
from robust_cusp.attacks.adaptive.state import Evasion
from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.budget import pairs_at_once
from robust_cusp.attacks.goals import is_reached
from robust_cusp.attacks.gradient.annealed import SHARP, annealed
from robust_cusp.attacks.gradient.linear import estimated_gradients
from robust_cusp.attacks.objectives import leads, top_rivals
from robust_cusp.attacks.poses import AT_ONCE, PoseSearch, drawn, images_at_once

_SCREEN_STEPS = 3
_FIRST_STEP = 0.7
_SOFT = (0.4, 0.015)
# First step, softness and the rank of the rival, for each round of small steps in turn.
_ROUNDS = ((0.1, SHARP, 0), (0.3, _SOFT, 0), (0.2, SHARP, 1), (0.3, SHARP, 0), (0.1, _SOFT, 0), (0.2, SHARP, 2))
_JITTER, _POLISH, _WORTHWHILE_GAIN = 0.1, 0.1, 0.03


def measure(state: Evasion, rows: Tensor) -> None:
    """How far these images are from wrong, and toward which class."""
    ahead = leads(state.fast.logits(state.point[rows]), state.labels[rows]).max(dim=1)
    state.value[rows], state.target[rows] = ahead.values.clamp_max(0) - state.fast.slack, ahead.indices


def selective_steps(state: Evasion, rows: Tensor, steps: int) -> None:
    objective = state.objective(state.fast, rows, targets := state.target[rows])
    state.record(rows, targets, annealed(objective, state.point[rows], state.region[rows], steps, _FIRST_STEP))


def other_classes(state: Evasion, rows: Tensor, rivals: int, retried: int, steps: int) -> None:
    """A few steps toward each likely class, then a full run toward those that came furthest."""
    likely = top_rivals(leads(state.fast.logits(state.region.centre[rows]), state.labels[rows]), rivals)
    reached = _toward_each(state, rows, likely, _SCREEN_STEPS, retry=False)
    promising = likely.gather(1, reached.topk(min(retried, likely.shape[1]), dim=1).indices)
    _toward_each(state, rows, promising, steps, retry=True)


def _toward_each(state: Evasion, waiting: Tensor, likely: Tensor, steps: int, retry: bool) -> Tensor:
    """Pairs of image and rival, as many at once as the chunk has images. Returns the value reached for each."""
    count, reached = likely.shape[1], []
    size = -(-pairs_at_once(state.point) // count)
    for rows, rivals in zip(waiting.split(size), likely.split(size), strict=True):
        pairs = rows.repeat_interleave(count)
        objective, region = state.objective(state.fast, pairs, rivals.flatten()), state.region[pairs]
        start, softness = (region.start(state.generator), _SOFT) if retry else (region.centre, SHARP)
        found = annealed(objective, start, region, steps, first_step=1.0, softness=softness)
        reached.append(found.value.view_as(rivals))
        best = reached[-1].argmax(dim=1) + torch.arange(len(rows), device=rows.device) * count
        state.record(rows, rivals.flatten()[best], found[best])
    return torch.cat(reached)


def blend(state: Evasion, rows: Tensor, steps: int, queries: int = 0) -> None:
    """With `queries`, the score's gradient is estimated from differences."""
    model, start, estimate = state.exact.model, state.point[rows], None

    def read(images: Tensor) -> Tensor:
        return torch.cat(model.judged(images, state.detector.score))[:, None]

    if queries:
        estimates = estimated_gradients(read, state.region[rows], start, queries // 2, model.batch_size(start))
        estimate = torch.cat(list(estimates))
    _blend_from(state, start, rows, state.target[rows], steps, estimate)


def _blend_from(
    state: Evasion, start: Tensor, rows: Tensor, targets: Tensor, steps: int, estimate: Tensor | None = None
) -> None:
    objective = state.objective(state.exact, rows, targets)
    state.record(rows, targets, blended(objective, state.detector, start, state.region[rows], steps, estimate))


def imitate(state: Evasion, rows: Tensor, steps: int, blended_steps: int) -> None:
    """Each image copies the nearest unflagged clean image of another class, then lowers its score again."""
    decoys, classes = state.detector.decoys()
    usable = is_reached(classes.expand(len(rows), -1), state.labels[rows])
    if not (served := usable.any(dim=1)).any():
        return
    rows = rows[served]
    region = state.region[rows]
    nearest = torch.cdist(region.centre.flatten(1), decoys.flatten(1)).where(usable[served], torch.inf).argmin(dim=1)
    decoys, targets = decoys[nearest], classes[nearest]
    wanted = torch.cat(state.exact.model.judged(decoys, likeness))
    objective = imitating(state.exact, state.detector[rows], state.labels[rows], targets, wanted)
    found = annealed(objective, region.project(decoys), region, steps, _FIRST_STEP)
    state.record(rows, targets, found)
    if (left := state.gaps()[rows] > 0).any():
        _blend_from(state, found.images[left], rows[left], targets[left], blended_steps)


def small_steps(state: Evasion, rows: Tensor, steps: int, rounds: int, idle_rounds: int) -> None:
    """From the clean image, again and again while that pays. A model that was taught to doubt attacked images knows
    them by their large, even noise, and a search that has made such noise does not get out of it."""
    idle = 0
    for number, (first_step, softness, rank) in enumerate(islice(cycle(_ROUNDS), rounds)):
        region = state.region[rows]
        targets = top_rivals(leads(state.fast.logits(region.centre), state.labels[rows]), rank + 1)[:, -1]
        objective = state.objective(state.fast, rows, targets)
        start = torch.lerp(region.centre, region.start(state.generator), _JITTER * (number >= len(_ROUNDS)))
        found = annealed(objective, start, region, steps, first_step, softness)
        state.record(rows, targets, annealed(objective, found.images, region, steps // 2, _POLISH))
        before, rows = len(rows), state.flagged()
        idle = 0 if len(rows) < (1 - _WORTHWHILE_GAIN) * before else idle + 1
        if idle == idle_rounds or not len(rows):
            return


def other_poses(state: Evasion, rows: Tensor, effort: str) -> None:
    """The coarse grid and a climb for all, and the whole search for those that are not yet wrong and unflagged."""
    search = PoseSearch(len(state.labels), effort, state.generator, rows.device)
    while len(rows):
        for some in rows.split(images_at_once(state.point)):
            poses, images = search.proposed(some, region := state.region[some])
            pairs = some.repeat_interleave(AT_ONCE)
            pose, value = search.learn(
                some, poses, state.objective(state.exact, pairs, state.target[pairs])(images).value
            )
            if (better := (value > 0) & (value >= search.values[some, 0])).any():
                state.offer(some[better], drawn(region[better], pose[better]))
        is_met = state.under_the_floor | (state.unflagged & (search.round >= search.first_rounds))
        rows = rows[~(is_met | search.is_done)[rows]]


def round_to_8_bits(state: Evasion, rows: Tensor) -> None:
    """Clean images are 8-bit and attacked ones are not, which a detector may have picked up on."""
    rounded = state.region[rows].snap(state.best.images[rows])
    inside = state.region[rows].contains(rounded)
    state.offer(rows[inside], rounded[inside])


def random_search(state: Evasion, rows: Tensor, queries: int) -> None:
    # It is too slow to press on to the floor, so here the threshold is the goal.
    plain = state.objective(state.exact, rows, state.target[rows])
    objective = replace(plain, loss=lambda *given: (reading := plain.loss(*given))._replace(success=reading.value > 1))
    found = square(objective, state.region[rows], state.generator, queries, state.point[rows], first_query=200)
    state.record(rows, state.target[rows], found)
