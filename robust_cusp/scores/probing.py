"""Scores that look at the image as well as the output."""

from dataclasses import replace

import torch
from torch import Tensor

from robust_cusp.models.model import Model
from robust_cusp.models.output import Output, Score
from robust_cusp.scores.direct import max_softmax

ODIN_TEMPERATURE = 1000.0
ODIN_STEP = 0.0014


def odin(model: Model) -> Score:
    """Liang, Li and Srikant's ODIN: the largest softmax at a high temperature, after one step that raises it."""

    def cooled(images: Tensor) -> Tensor:
        output = model(images)
        return max_softmax(replace(output, logits=output.logits / ODIN_TEMPERATURE))

    def score(output: Output) -> Tensor:
        assert output.images is not None
        with torch.enable_grad():
            images = output.images.detach().requires_grad_()
            (gradient,) = torch.autograd.grad((cooled(images) + 0 * images.sum()).sum(), images)
        model.tally.backward += len(images)
        return cooled(output.images - ODIN_STEP * gradient.sign())

    return score


def random_score(output: Output) -> Tensor:
    """Uniform in [0, 1) and unrelated to anything: the chance level. Hashing the pixels makes it repeatable."""
    assert output.images is not None
    bits = output.images.detach().flatten(1).contiguous().view(torch.int32).long()
    weights = torch.arange(1, bits.shape[1] + 1, device=bits.device) * 40_503 % 65_521
    mixed = (bits % 1_000_003 * weights).sum(dim=1) % 16_777_213
    return (mixed * mixed % 16_777_213).float() / 16_777_213
