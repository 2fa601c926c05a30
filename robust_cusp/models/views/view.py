"""The model as an attack sees it."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robust_cusp.errors import first_line
from robust_cusp.models.model import Forward, Model
from robust_cusp.models.output import Output
from robust_cusp.models.views.backward import WAYS, Backward
from robust_cusp.models.views.repairs.repair import Repair
from robust_cusp.models.views.soft_relu import SoftRelus
from robust_cusp.runtime.devices import is_device_fault

TYPICAL_SPREAD = 8.0
"""The gap between the largest and the mean logit to which scale-free views bring every model."""
_INSET = 1e-6


@dataclass(frozen=True)
class View:
    model: Model
    fast_copy: Forward | None = None
    temperature: float = 1.0
    spread: float = TYPICAL_SPREAD
    """The model's own gap between the largest and the mean logit."""
    noise: float = 0.0
    """How far a margin must pass zero, as a share of the spread, before the judge is sure to agree."""
    draws: int = 1
    repair: Repair | None = None
    inside_box: bool = False
    """Take gradients a hair inside [0, 1]: a model that clamps its input has none at black and white pixels."""
    softness: float = 0.0
    backward: Backward = WAYS[0]

    @property
    def slack(self) -> float:
        return max(self.noise, 1e-5) * self.spread / self.temperature

    def scale_free(self) -> "View":
        return replace(self, temperature=self.spread / TYPICAL_SPREAD)

    def unaligned(self) -> "View":
        """With a repair's own values, even where the real model decides otherwise."""
        return replace(self, repair=self.repair and replace(self.repair, aligned=False))

    def on_real_values(self) -> "View":
        """For attacks that take no gradient, and so need no stand-ins."""
        return replace(self, repair=self.repair and replace(self.repair, smooth=False))

    def as_differentiated(self) -> "View":
        """The function of which this view gives the true gradient."""
        return replace(self, repair=self.repair and replace(self.repair, aligned=False, smooth=True))

    def __call__(self, images: Tensor) -> Output:
        images = images if self.model.takes_gradients or self.repair else images.detach()
        if self.inside_box and images.requires_grad:
            images = images + (images.clamp(_INSET, 1 - _INSET) - images).detach()
        repair = replace(self.repair, softness=self.softness) if self.repair and self.softness else self.repair
        run = partial(repair, self.model) if repair else partial(self.model, forward=self.fast_copy)
        softened = SoftRelus(self.softness) if self.softness and images.requires_grad else nullcontext()
        with softened, self.backward.recording():
            return (
                replace(self.model.averaged(run, images, self.draws), assumed=None) if self.draws > 1 else run(images)
            )

    def climbed(self, output: Output) -> Tensor:
        """The values that attacks climb."""
        ranking, absent = output.ranking, self.model.absent
        return (
            ranking
            if absent is None
            else ranking.masked_fill(absent & (ranking < ranking.amax(dim=1, keepdim=True)), -torch.inf)
        ) / self.temperature

    def logits(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat(self.model.in_batches(images, lambda rows: self.climbed(self(images[rows])), self.draws))

    def gradient(self, value: Tensor, images: Tensor, keep_graph: bool = False) -> Tensor:
        """Always finite. Zero and non-finite gradients are counted, and errors are kept for the report."""
        gradient = None
        if value.requires_grad:
            try:
                gradient = self.backward.gradient(value.sum(), images, keep_graph)
            except Exception as error:  # a user's own backward function can raise anything
                if is_device_fault(error):
                    raise
                self.model.backward_errors[first_line(error)] = None
        gradient = torch.zeros_like(images) if gradient is None else gradient
        largest = gradient.amax(dim=(1, 2, 3)).maximum(-gradient.amin(dim=(1, 2, 3)))
        tally = self.model.tally
        tally.backward += len(images) * self.draws
        if images.is_cpu and 0 < float(largest.min()) <= float(largest.max()) < math.inf:
            return gradient  # only on a CPU is that look free
        tally.zero_gradients += (largest == 0).sum()
        tally.non_finite_gradients += (~largest.isfinite()).sum()
        return gradient.nan_to_num(nan=0.0, posinf=1e18, neginf=-1e18)
