"""What the probe before a sweep found out about a model."""

from dataclasses import dataclass

from torch import Tensor

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.models.model import Model
from robust_cusp.models.views.view import View


@dataclass(frozen=True)
class Diagnosis:
    exact: View
    fast: View
    probe: tuple[Tensor, Tensor]
    """The images that were probed, and their labels."""
    precision: str = "float32"
    checks: tuple[Check, ...] = ()
    attacked: tuple[Tensor, ...] = ()
    """The probed images under each of the probe's attacks."""
    masked: bool = False
    """The model gives no usable gradient, so gradient-free attacks get every image."""
    flat_scores: frozenset[str] = frozenset()

    @classmethod
    def unchecked(cls, model: Model, images: Tensor, labels: Tensor) -> "Diagnosis":
        return cls(view := View(model), view, (images, labels))

    @property
    def doubted(self) -> bool:
        """Plain gradient attacks cannot be trusted on this model."""
        return any(check.escalates for check in self.checks)
