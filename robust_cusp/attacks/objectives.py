"""What an attack climbs, and what counts as success."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from robust_cusp.attacks.goals import is_aimed, is_reached
from robust_cusp.models.output import Output
from robust_cusp.models.views.view import View

_FAR_AHEAD = 1e30
_SOFT_RIVALS = 3.0


class Reading(NamedTuple):
    value: Tensor
    success: Tensor


@dataclass(frozen=True, eq=False)
class Objective:
    """Images to a value and a success for each. `loss` takes a batch's output and that batch's rows of `columns`."""

    view: View
    loss: Callable[..., Reading]
    columns: tuple[Tensor, ...]
    softens: bool = False
    """The loss takes the view's `softness` too."""

    def __getitem__(self, rows: Tensor | slice) -> "Objective":
        return replace(self, columns=tuple(column[rows] for column in self.columns))

    def softened(self, softness: float) -> "Objective":
        return replace(self, view=replace(self.view, softness=softness))

    def __call__(self, images: Tensor) -> Reading:
        with torch.no_grad():
            parts = self._in_batches(images, lambda rows: self._read(images[rows], rows))
        return Reading(*parts)

    def with_gradient(self, images: Tensor) -> tuple[Reading, Tensor]:
        def work(rows: slice) -> tuple[Tensor, ...]:
            batch = images[rows].detach().requires_grad_()
            value, success = self._read(batch, rows)
            return value.detach(), success, self.view.gradient(value, batch)

        with torch.enable_grad():
            value, success, gradient = self._in_batches(images, work)
        return Reading(value, success), gradient

    def _read(self, batch: Tensor, rows: slice) -> Reading:
        softness = {"softness": self.view.softness} if self.softens else {}
        value, success = self.loss(self.view(batch), *(column[rows] for column in self.columns), **softness)
        finite = value.isfinite()
        return Reading(value.where(finite, -torch.inf), success & finite)

    def _in_batches(self, images: Tensor, work: Callable[[slice], tuple[Tensor, ...]]) -> list[Tensor]:
        batches = self.view.model.in_batches(images, work, self.view.draws)
        return [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*batches, strict=True)]


def leads(logits: Tensor, labels: Tensor, softness: float = 0.0) -> Tensor:
    """How far each class is ahead of the true one, which itself gets -inf. Where the output is NaN the image is not
    right, so every class is far ahead.

    With a target, only that has a lead: over the best other class. With `softness`, its gradient also minds the
    classes that are about so far behind that one.
    """
    own = labels[:, 1:] if is_aimed(labels) else labels[:, None]
    ahead = (logits - logits.gather(1, own)).nan_to_num(_FAR_AHEAD, _FAR_AHEAD, -torch.inf).scatter(1, own, -torch.inf)
    if not is_aimed(labels):
        return ahead
    behind = ahead.amax(dim=1, keepdim=True)
    if softness:
        weights = ((ahead.detach() - behind.detach()) / softness).softmax(dim=1)
        mixed = (weights * ahead.clamp_min(-_FAR_AHEAD)).sum(dim=1, keepdim=True)
        behind = behind.detach() + (mixed - mixed.detach())
    return torch.full_like(ahead, -torch.inf).scatter(1, own, -behind)


def top_rivals(ahead: Tensor, count: int) -> Tensor:
    """The wrong classes with the largest `leads`, best first: `count` of them, or as many as are present."""
    present = int((ahead > -torch.inf).sum(dim=1).max())
    return ahead.topk(max(1, min(count, present)), dim=1).indices


def of_other_classes(classes: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
    """For each label, a random position in `classes` that an attack may aim at, if there is one."""
    differs = is_reached(classes.expand(len(labels), -1), labels)
    return (torch.rand(differs.shape, generator=generator, device=labels.device) + differs).argmax(dim=1)


def _misclassification(view: View, value: Callable[..., Tensor], labels: Tensor, *more: Tensor) -> Objective:
    def loss(output: Output, labels: Tensor, *more: Tensor, softness: float = 0.0) -> Reading:
        logits = view.climbed(output)
        ahead = leads(logits, labels, _SOFT_RIVALS * softness)
        return Reading(value(ahead, logits, *more), ahead.amax(dim=1) > view.slack)

    return Objective(view, loss, (labels, *more), softens=True)


def cross_entropy(view: View, labels: Tensor) -> Objective:
    """The log-odds against the true class. Cross-entropy is their softplus, so both have the same gradient
    direction, but this one does not underflow on confident images."""
    if is_aimed(labels):
        return _misclassification(
            view, lambda _, logits, aim: -leads(logits, aim).logsumexp(dim=1), labels, labels[:, 1]
        )
    return _misclassification(view, lambda ahead, _: ahead.logsumexp(dim=1), labels)


def margin(view: View, labels: Tensor, targets: Tensor | None = None) -> Objective:
    """The lead of the target class, or of the best wrong one. Any wrong prediction is a success."""
    if targets is None:
        return _misclassification(view, lambda ahead, _: ahead.max(dim=1).values, labels)
    return _misclassification(view, lambda ahead, _, aim: ahead.gather(1, aim[:, None])[:, 0], labels, targets)


def dlr(view: View, labels: Tensor, targets: Tensor | None = None) -> Objective:
    """Croce and Hein's difference of logits ratio; the plain margin where there are too few classes for it."""

    def ratio(ahead: Tensor, logits: Tensor, aim: Tensor | None = None) -> Tensor:
        lead = ahead.max(dim=1).values if aim is None else ahead.gather(1, aim[:, None])[:, 0]
        needed = 3 if aim is None else 4
        if logits.shape[1] < needed:
            return lead
        top = logits.topk(needed, dim=1).values
        scale = top[:, 0] - top[:, 2:].mean(dim=1)
        return lead / (scale + 1e-12).where(scale.isfinite(), 1)

    return _misclassification(view, ratio, labels, *([] if targets is None else [targets]))
