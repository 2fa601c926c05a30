"""A repair that takes its gradient from another network."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.views.repairs.causes import Cause
from robust_cusp.models.views.repairs.repair import Repair
from robust_cusp.models.views.repairs.replay import straight_through
from robust_cusp.models.views.view import View


@dataclass(frozen=True)
class Relative(Repair):
    """A copy of the model in torch, or a `--surrogate`."""

    view: View
    kind: str

    def guided(self, model: Model, images: Tensor, located: bool = False) -> tuple[Output, frozenset[Cause]]:
        with torch.no_grad():
            output = model(images.detach())
        view = replace(
            self.view, temperature=1.0, repair=self.view.repair and replace(self.view.repair, softness=self.softness)
        )
        climbed = (view.as_differentiated() if self.smooth else view)(images).ranking
        for name, count in view.model.tally.take().items():
            setattr(model.tally, name, getattr(model.tally, name) + count)
        logits = straight_through(output.logits, climbed)
        causes = frozenset({Cause(self.kind)})
        if located and view.repair and self.kind != "surrogate":
            causes |= {Cause(cause.kind) for cause in view.repair.guided(view.model, images, located)[1]}
        return replace(output, logits=logits, evidence=climbed, images=images), causes
