"""Logits for a model whose head is out of sight, as a scikit-learn classifier on a network's features is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.views.repairs.tape import Tape, recorded
from robust_cusp.models.views.repairs.taps import Tap, width

_SAMPLES_PER_FEATURE, _FEWEST_SAMPLES, _MOST_SAMPLES = 3, 512, 4096
_NOISE, _RIDGES = 0.05, (1e-1, 1e-3, 1e-5, 1e-7)


def feature_step(tape: Tape, images: int, classes: int) -> int | None:
    """The last that computes a vector for each image, longer than the logits, from real numbers."""
    for number, step in reversed(list(enumerate(tape.steps))):
        result, is_computed = step.results[0], any(value.varies and value.is_real for value in step.inputs)
        is_vector = width(result) > classes and result.tensor.numel() == images * width(result)
        if is_computed and is_vector and result.is_real and step.name != "lift_fresh":
            return number
    return None


@dataclass(frozen=True, eq=False)
class Readout(Tap):
    weights: Tensor
    biases: Tensor
    cause = "readout"

    def steps(self, tape: Tape, images: int, classes: int) -> list[int]:
        return [] if (number := feature_step(tape, images, classes)) is None else [number]

    def logits(self, results: Sequence[Tensor], tape: Tape, output: Output, smooth: bool) -> Tensor:
        return torch.addmm(self.biases, results[0].flatten(1), self.weights)


def fitted_readout(model: Model, images: Tensor, length: int) -> Readout:
    """By ridge regression on noisy blends of the images. Held-out ones settle the ridge, and what is regressed."""
    count = min(max(_SAMPLES_PER_FEATURE * length, _FEWEST_SAMPLES), _MOST_SAMPLES)

    def work(rows: slice) -> tuple[Tensor, Tensor]:
        first, second = images[torch.randint(len(images), (2, rows.stop - rows.start))]
        blend, noise = torch.rand(2, len(first), 1, 1, 1, device=images.device)
        batch = (torch.lerp(first, second.flip(3), blend / 2) + _NOISE * noise * torch.randn_like(first)).clamp(0, 1)
        output, tape = recorded(lambda: model(batch), [batch])
        features = tape.steps[feature_step(tape, *output.logits.shape) or 0].results[0].as_float().flatten(1)
        return features.cpu().double(), output.logits.cpu().double()

    batches = model.in_batches(images[:1].expand(count, -1, -1, -1), work)
    features, logits = (torch.cat(parts) for parts in zip(*batches, strict=True))
    answers, held, centre = logits.argmax(dim=1), count // 8, features.mean(dim=0)
    left, sizes, right = torch.linalg.svd(features[held:] - centre, full_matrices=False)
    targets = logits.nan_to_num(), functional.one_hot(answers, logits.shape[1]).double()

    def fit(wanted: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        shrunk = sizes / (sizes.square() + ridge * sizes.square().mean())
        weights = right.T @ (shrunk[:, None] * (left.T @ (wanted[held:] - wanted.mean(dim=0))))
        return weights, wanted.mean(dim=0) - centre @ weights

    fits = [fit(*settings) for settings in product(targets, _RIDGES)]
    best = max(fits, key=lambda one: int(((features[:held] @ one[0] + one[1]).argmax(dim=1) == answers[:held]).sum()))
    return Readout(*(part.float().to(images.device) for part in best))
