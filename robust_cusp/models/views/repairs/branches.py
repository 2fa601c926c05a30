"""For a model that mixes the answers of several networks, of which one is so sure that the mix shows no slope in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_cusp.models.logits import typical_spread
from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.reading import as_logits
from robust_cusp.models.views.repairs.replay import Mends, Replay, straight_through
from robust_cusp.models.views.repairs.tape import Tape, recorded
from robust_cusp.models.views.repairs.taps import Heads, Tap, by_image

_SPREAD = 8.0
"""Every branch's logits are brought to this scale. On a smaller one, a branch that is fooled would still take part
of the change that the others need."""
_TIE_BREAK = 1e-3
# A branch is saturated if less than this share of a change in its logits reaches the output, on so many images.
_FAINT, _MANY_IMAGES = 0.02, 1 / 3


@dataclass(frozen=True)
class Branches(Tap):
    """The model's own values, with the gradient of a loss for each branch: the log-probability that it gives to the
    class that the attack wants. That keeps its slope until the branch is fooled, and then leaves the rest to others."""

    scales: list[float] = field(default_factory=list)
    cause = "tap"

    def steps(self, tape: Tape, images: int, classes: int) -> list[int]:
        return Heads().steps(tape, images, classes)

    def logits(self, results: Sequence[Tensor], tape: Tape, output: Output, smooth: bool) -> Tensor | None:
        classes = output.logits.shape[1]
        # A branch that is asked only about some images, as a referee is, cannot be lined up with the others.
        whole = [one for result in results for one in by_image([result], len(output.logits), classes)]
        if not (answers := by_image(results, len(output.logits), classes) or whole):
            return None
        branches = torch.cat(answers)
        if not self.scales:
            self.scales.extend(_scale(branch.detach(), output.prediction) for branch in branches)
        if len(branches) != len(self.scales):
            return None
        losses = (branches * branches.new_tensor(self.scales)[:, None, None]).log_softmax(dim=2).sum(dim=0)
        # Votes stay the same until one flips, so the branches say which of two points came closer.
        return straight_through(output.ranking.detach() + _TIE_BREAK * losses.detach(), _OnlyRaised.apply(losses))


def _scale(logits: Tensor, predictions: Tensor) -> float:
    """Negative for a branch that gives distances."""
    is_rising = logits.gather(1, predictions[:, None]).mean() >= logits.mean()
    return (1 if is_rising else -1) * _SPREAD / typical_spread(logits)


class _OnlyRaised(torch.autograd.Function):
    """Drops the part of a gradient that would lower a class, since that part never saturates."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].clamp_min(0)


def is_mix(model: Model, image: Tensor) -> bool:
    """It computes several answers side by side, and does not use one to rework the image for the next."""
    output, tape = recorded(partial(model, image), [image])
    numbers = Heads().steps(tape, *output.logits.shape)
    heads = [tape.steps[number].results[0] for number in numbers]
    answers = by_image([head.as_float() for head in heads], *output.logits.shape) if heads else []
    # A program with a fixed batch size fills it up with copies, which differ only by rounding.
    if not answers or torch.allclose(every := torch.cat(answers), every[:1].expand_as(every), rtol=1e-4, atol=1e-5):
        return False
    derived = {heads[0].storage}
    for step in tape.steps[numbers[0] + 1 : numbers[-1]]:
        if any(value.storage in derived for value in step.inputs):
            if step.results[0].tensor.shape == image.shape:
                return False
            derived.update(value.storage for value in step.results)
    return True


def has_saturated_branch(model: Model, images: Tensor, mends: Mends, singly: bool) -> bool:
    batches = images.split(1 if singly else len(images))
    return sum(_is_saturated_on(model, batch, mends) for batch in batches) > _MANY_IMAGES * len(batches)


def _is_saturated_on(model: Model, images: Tensor, mends: Mends) -> bool:
    output, tape = recorded(partial(model, images), [images])
    model.tally.forward += len(images)
    with torch.enable_grad():
        replay, heads = Replay(tape, [images.detach().requires_grad_()], mends, smooth=False), []
        for number in Heads(follows=False).steps(tape, *output.logits.shape):
            replay.run(number + 1)
            if shadow := replay.shadow_of(tape.steps[number].results[0]):
                heads.append(shadow.tensor)
        if not (heads and (mixed := replay.final(output.ranking))):
            return bool(heads)
        margins = -mixed.tensor.topk(2, dim=1).values.diff() / typical_spread(output.ranking.detach())
        slopes = torch.autograd.grad(margins.sum(), heads, materialize_grads=True)
    classes = output.logits.shape[1]
    return any(_is_faint(head.detach(), slope, classes) for head, slope in zip(heads, slopes, strict=True))


def _is_faint(head: Tensor, slope: Tensor, classes: int) -> bool:
    columns = classes if classes in head.shape[1:] else 1
    spread = typical_spread(as_logits(head.reshape(-1, columns)))
    reach = spread * slope.reshape(-1, columns).nan_to_num(0, 0, 0).abs().amax(dim=1)
    return bool((reach < _FAINT).float().mean() > _MANY_IMAGES)
