"""What the probe before a sweep found out about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.models.model import Model
from robust_cusp.models.output import Score
from robust_cusp.models.views.repairs.causes import BRIDGES, Cause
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
    runners_up: tuple[View, ...] = ()
    """Of the race among repairs. The worst-case search gives them a short run on survivors."""
    contenders: tuple[View, ...] = ()
    """Views that may break what `exact` cannot, and get more: a repair that beat a sound gradient, the gradient
    that a repair replaced, or the losses of a mix's branches."""
    suspects: Tensor | None = None
    """The probed images that failed a check."""
    scores: Mapping[str, Score] = field(default_factory=dict)
    """The user's scores whose gradient was repaired."""
    causes: frozenset[Cause] = frozenset()
    """What the repair mends."""
    surrogates: tuple[View, ...] = ()
    of_target: tuple[Tensor, Tensor] | None = None
    """Images of the target class, and that class for each."""

    @classmethod
    def unchecked(cls, model: Model, images: Tensor, labels: Tensor) -> "Diagnosis":
        return cls(view := View(model), view, (images, labels))

    @property
    def unrepaired(self) -> View:
        """For other people's attacks, which expect the model's own output."""
        return View(self.exact.model, draws=self.exact.draws) if self.exact.repair else self.exact

    @property
    def bridged(self) -> bool:
        return any(cause.kind in BRIDGES for cause in self.causes)

    @property
    def is_noisy(self) -> bool:
        """The model is so random that averaging does not cure it, so no search can earn it a pass."""
        return any(check.id == "random-outputs" and check.in_doubt for check in self.checks)

    @property
    def strategy(self) -> tuple[bool, ...]:
        """It differs whenever a sweep starts again, so the work that was stored before is not taken for the new."""
        return self.doubted, self.questioned, self.needs_search, self.exact.repair is not None

    @property
    def needs_search(self) -> bool:
        return self.questioned or bool(self.contenders) or any(cause.kind != "converted" for cause in self.causes)

    @property
    def questioned(self) -> bool:
        """Plain gradient attacks cannot be trusted on some images."""
        return any(check.escalates for check in self.checks)

    @property
    def doubted(self) -> bool:
        """Plain gradient attacks cannot be trusted on this model."""
        return any(check.is_widespread for check in self.checks)
