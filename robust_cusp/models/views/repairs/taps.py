"""Finding on a tape what a model's answer rests on: the logits of its last layer, or else distances or features."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.output import Output
from robust_cusp.models.reading import as_logits
from robust_cusp.models.views.repairs.replay import LAYERS, straight_through
from robust_cusp.models.views.repairs.tape import Key, Step, Tape, Value

_POOLS = ("mean", "sum", "avg_pool", "adaptive_avg_pool", "index", "slice")
_KEEP_THE_ORDER = {
    "add", "sub", "rsub", "mul", "div", "neg", "native_batch_norm", "native_batch_norm_legit_no_training", "batch_norm",
    "log_softmax", "view", "unsafe_view", "reshape", "flatten", "squeeze", "clone", "dequantize", "to_copy",
}  # fmt: skip
_SELECTIONS = ("topk", "sort", "argmin", "argmax", "min", "max")
_LEAST_AGREEMENT = 0.6
_NEIGHBOURS = 10


class Tap(ABC):
    cause: ClassVar[str]

    @abstractmethod
    def steps(self, tape: Tape, images: int, classes: int) -> list[int]:
        """The numbers of those whose results it reads."""

    @abstractmethod
    def logits(self, results: Sequence[Tensor], tape: Tape, output: Output, smooth: bool) -> Tensor | None:
        """None if they do not explain the model's answers."""


def width(value: Value) -> int:
    """Of a batch of vectors, or of a stack of such; 0 for anything else."""
    sides = list(value.tensor.shape)
    while len(sides) > 2 and sides[-1] == 1:
        sides.pop()
    return sides[-1] if 2 <= len(sides) <= 3 else 0


def _orientation(values: Tensor, predictions: Tensor) -> int:
    """1 for values that mostly name the model's answer, -1 for distances, and 0 for any others."""
    agreement = {sign: ((sign * values).argmax(dim=-1) == predictions).float().mean() for sign in (1, -1)}
    return next((sign for sign, share in agreement.items() if share >= _LEAST_AGREEMENT), 0)


@dataclass(frozen=True)
class Heads(Tap):
    """The mean over every call of a layer that gives one value for each class, or over some of them."""

    chosen: slice = field(default_factory=lambda: slice(None))
    signs: dict[int, list[int]] = field(default_factory=dict)
    follows: bool = True
    """Each layer's result is followed through the steps that keep the order of its classes."""
    cause = "tap"

    def steps(self, tape: Tape, images: int, classes: int) -> list[int]:
        found: list[int] = []
        followed: dict[Key, int] = {}
        for number, step in enumerate(tape.steps):
            result, varying = step.results[0], [value for value in step.inputs if value.varies]
            if not (varying and result.is_real and width(result) in (classes, 1 if classes == 2 else classes)):
                continue
            is_pool = step.name.startswith(_POOLS) and varying[0].is_real and width(varying[0]) != classes
            if self.follows and len(varying) == 1 and varying[0].key in followed and step.name in _KEEP_THE_ORDER:
                followed[result.key] = followed.pop(varying[0].key)
                found[followed[result.key]] = number
            elif step.name.startswith(LAYERS) or (is_pool and width(result) == classes):
                followed[result.key] = len(found)
                found.append(number)
        return found

    def logits(self, results: Sequence[Tensor], tape: Tape, output: Output, smooth: bool) -> Tensor | None:
        heads = by_image(results, *output.logits.shape)
        signs = self.signs.setdefault(len(heads), [_orientation(head, output.prediction) for head in heads])
        if not (heads := [sign * head for sign, head in zip(signs, heads, strict=True) if sign][self.chosen]):
            return None
        copies = torch.cat(heads)
        ballots = sum(step.results[-1].tensor.numel() for step in tape.steps if step.name in ("argmax", "max"))
        if smooth or len(copies) < 3 or ballots < len(copies) * len(output.logits):
            return copies.mean(dim=0)
        # A vote changes where the middle one does.
        answer = output.prediction.view(1, -1, 1).expand(len(copies), -1, -1)
        middle = (copies - copies.gather(2, answer)).detach().median(dim=0).values
        return straight_through(middle, copies.mean(dim=0))


def by_image(heads: Sequence[Tensor], images: int, classes: int) -> list[Tensor]:
    """Each as (copies, images, classes), since a model may put several copies of its images into one batch."""
    rows = [as_logits(head.reshape(-1, classes if classes in head.shape[1:] else 1)) for head in heads]
    if any(len(one) % images for one in rows):  # the model loops over its batch
        rows = [torch.cat(rows)]

    def scatter(copies: Tensor) -> float:
        return float(copies.detach().var(dim=0, correction=0).sum()) if len(copies) > 1 else 0.0

    return [
        min(one.unflatten(0, (-1, images)), one.unflatten(0, (images, -1)).transpose(0, 1), key=scatter)
        for one in rows
        if len(one) % images == 0
    ]


@dataclass(frozen=True)
class Neighbours(Tap):
    """For a model that looks up the labels of the nearest stored examples: a soft vote of them all."""

    fitted: dict[str, Any] = field(default_factory=dict)
    cause = "neighbours"

    def steps(self, tape: Tape, images: int, classes: int) -> list[int]:
        return [found[0]] if (found := _lookup(tape, images, classes)) else []

    def logits(self, results: Sequence[Tensor], tape: Tape, output: Output, smooth: bool) -> Tensor | None:
        if not (found := _lookup(tape, *output.logits.shape)):
            return None
        members = functional.one_hot(found[1].to(results[0].device), output.logits.shape[1]).float()

        def vote(closeness: Tensor, temperature: float) -> Tensor:
            weights = ((closeness - closeness.detach().amax(dim=1, keepdim=True)) / temperature).clamp_min(-60).exp()
            return (weights @ members + 1e-30).log()

        if not self.fitted:
            for sign in (1, -1):
                nearest = (sign * results[0].detach()).topk(min(_NEIGHBOURS, results[0].shape[1])).values
                temperature = float((nearest[:, 0] - nearest[:, -1]).median().clamp_min(1e-12)) / 2
                if _orientation(vote(sign * results[0], temperature), output.prediction) == 1:
                    self.fitted.update(sign=sign, temperature=temperature)
        return vote(self.fitted["sign"] * results[0], self.fitted["temperature"]) if self.fitted else None


def _lookup(tape: Tape, images: int, classes: int) -> tuple[int, Tensor] | None:
    """The step that gave the distances from which some were selected, and the class of each stored example."""
    makers: dict[Key, int] = {}
    selected: Step | None = None
    for number, step in enumerate(tape.steps):
        if not step.inputs:
            continue
        given = step.inputs[0]
        if step.name in _SELECTIONS and given.key in makers and width(given) > classes and len(given.tensor) == images:
            selected = step
        elif selected and step.name in ("index", "index_select", "gather", "take") and not given.varies:
            table = given.tensor.argmax(dim=1) if given.tensor.shape[1:] == (classes,) else given.tensor
            table = table[0] if table.ndim == 2 else table
            if table.shape == (width(selected.inputs[0]),) and 0 <= table.min() <= table.max() < classes:
                return makers[selected.inputs[0].key], table.long()
        makers[step.results[0].key] = number
    return None
