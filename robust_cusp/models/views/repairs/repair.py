"""What all repairs share: values to climb that have a gradient, beside the real model's answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.reading import joined
from robust_cusp.models.views.repairs.causes import Cause

_NARROW_LEAD = 0.01


@dataclass(frozen=True, kw_only=True)
class Repair(ABC):
    smooth: bool = False
    """Stand-ins give the values too, so that the gradient is their true one."""
    aligned: bool = True
    """The class that the real model predicts is put in the lead, so that attacks stop when that model is wrong."""
    singly: bool = False
    """It must see each image on its own, since the model works on one at a time."""
    softness: float = 0.0
    """The view's, which falls during an annealed attack."""

    @abstractmethod
    def guided(self, model: Model, images: Tensor, located: bool = False) -> tuple[Output, frozenset[Cause]]:
        """The model's real output, with the values to climb as its `evidence`; and what had to be mended."""

    def __call__(self, model: Model, images: Tensor) -> Output:
        if self.singly and len(images) > 1:
            return joined([self(model, image) for image in images.split(1)])
        output = self.guided(model, images)[0]
        return replace(output, evidence=_led_by(output.ranking, output.prediction)) if self.aligned else output


def _led_by(values: Tensor, classes: Tensor) -> Tensor:
    """A class that is behind gets a narrow lead, the narrower the further behind. Gradients stay as they are."""
    with torch.no_grad():
        top = values.topk(min(3, values.shape[1]), dim=1).values
        scale = (top[:, :1] - top[:, -1:]).nan_to_num(1, 1, 1).maximum(0.1 * top[:, :1].abs()).clamp_min(1e-20)
        lead = values.gather(1, classes[:, None]) - values.scatter(1, classes[:, None], -torch.inf).amax(
            1, keepdim=True
        )
        wanted = _NARROW_LEAD * scale / (1 + (_NARROW_LEAD - lead / scale).clamp_min(0))
    return values.scatter_add(1, classes[:, None], (wanted - lead).clamp_min(0).nan_to_num(0, 0, 0))
