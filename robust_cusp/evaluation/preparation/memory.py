"""Finding out whether a model repeats its answer for near copies of earlier images.

Such a model looks robust to an evaluation, which shows it each clean image first. An attacker need not.

The test bisects a few lines of equal length, each between two images that get different answers. Without a memory, the
answer changes wherever the line meets the decision boundary, and the late digits of that place are random. With one,
it changes at a fixed distance from a point that was asked about before, so those digits are the same on every line.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.evaluation.preparation.preflight import logits_of
from robust_cusp.models.logits import typical_spread
from robust_cusp.models.model import Model
from robust_cusp.models.queries.canaries import answers_in

_LINES, _ALIKE = 5, 3
_HALVINGS, _LATE_STEPS = 8, 12
_LATE_SPLIT = 0.45
"""Off the middle, so that the nearer of two remembered points is never a tie."""
_SAME_PLACE = 1e-3
"""As a share of what the halvings leave. Three of five random places are so close about once in 8,000 runs."""
_OFFSET = 0.1
"""Noise on both ends, or a model that ignores flips and shifts would give the same place on every line."""
_WITNESS_HALVINGS = 6
_JUMP = 0.25
"""As a share of the logits' spread."""
_FORMS = list(product((False, True), (False, True), (1, 3), (False, True)))
MOST_QUERIES = 2 * len(_FORMS) + _LINES * (_HALVINGS + _LATE_STEPS)


@dataclass(frozen=True)
class Crossings:
    """Where the answer changes on each line."""

    places: np.ndarray
    """As shares of the line. Another model would have others."""
    witnesses: Tensor
    """Images close by on either side."""
    witness_logits: Tensor
    are_plateaus: np.ndarray
    """Whether the scores jump there, and do not move at all on either side."""

    def check(self, trusts_scores: bool) -> Check:
        within = self.places * 2**_HALVINGS % 1
        from_edge = np.sort(np.minimum(within, 1 - within))
        coincide = (from_edge[_ALIKE - 1 :] - from_edge[: 1 - _ALIKE] < _SAME_PLACE).any()
        if coincide or (trusts_scores and self.are_plateaus.sum() >= _ALIKE):
            return Check("remembers", "It repeats its answer for near copies of images that it has seen.")
        return Check("remembers")


def find_crossings(model: Model, pair: Tensor) -> Crossings | None:
    """From two images that get different answers. None if too few lines keep those apart."""
    found = []
    for ends in _lines(pair):
        logits = logits_of(model, ends)
        if len(answers_in(logits).unique()) == 2:
            found.append((ends, logits))
        if len(found) == _LINES:
            break
    if len(found) < _ALIKE:
        return None
    # Each is (lines, 2, ...), with the side of the line's start first.
    ends, logits = (torch.stack(column) for column in zip(*found, strict=True))
    images, lines = ends.clone(), torch.arange(len(ends), device=model.device)
    bounds = ends.new_tensor([0.0, 1.0]).repeat(len(ends), 1)
    scores_are_fine = len(logits.flatten(0, 1).unique(dim=0)) == 2 * len(ends)
    spread, first_answer = typical_spread(logits.flatten(0, 1)), answers_in(logits[:, 0])
    for step in range(_HALVINGS + _LATE_STEPS):
        if step == _WITNESS_HALVINGS:
            witnesses, witness_logits = images.clone(), logits.clone()
        place = torch.lerp(bounds[:, 0], bounds[:, 1], 0.5 if step < _HALVINGS else _LATE_SPLIT)
        between = torch.lerp(ends[:, 0], ends[:, 1], place[:, None, None, None])
        now = logits_of(model, between)
        side = (answers_in(now) != first_answer).long()
        bounds[lines, side], images[lines, side], logits[lines, side] = place, between, now
    jumps = (logits[:, 0] - logits[:, 1]).nan_to_num(0, 0, 0).abs().amax(dim=1) > _JUMP * spread
    are_plateaus = jumps & (logits == witness_logits).flatten(1).all(dim=1) & scores_are_fine
    places = bounds.cpu().double().mean(dim=1).numpy()
    return Crossings(places, witnesses.flatten(0, 1), witness_logits.flatten(0, 1), are_plateaus.cpu().numpy())


def _lines(pair: Tensor) -> Iterator[Tensor]:
    """The two ends of each. All are the pair with its pixels rearranged, so they have one length under any norm."""
    generator = torch.Generator().manual_seed(0)
    for inverted, upside_down, shift, mirrored in _FORMS:
        ends = (1 - pair if inverted else pair).roll((shift, shift), dims=(2, 3))
        ends = ends.flip([axis for axis, flips in ((2, upside_down), (3, mirrored)) if flips])
        yield torch.lerp(ends, torch.rand(ends.shape[1:], generator=generator).to(ends.device), _OFFSET)
