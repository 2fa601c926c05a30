"""What every attack is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.judge import Judge
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import Region
from robust_cusp.threats.registry import Threat

if TYPE_CHECKING:
    from robust_cusp.attacks.adaptive.detector import Detector


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    threat: Threat
    eps: float
    """As it was asked for. The region has one for each image, in float32."""
    diagnosis: Diagnosis
    judge: Judge
    labels: Tensor
    seed: int
    steps: int = 1
    effort: str = "standard"
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those that only this attack has."""
    positions: np.ndarray | None = None
    """Where each image stands in the user's data."""
    detector: "Detector | None" = None
    shared: dict[str, Tensor] = field(default_factory=dict)
    """Work on these images that serves every epsilon."""

    @property
    def exact(self) -> View:
        return self.diagnosis.exact

    @property
    def fast(self) -> View:
        return self.diagnosis.fast

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator(self.labels.device).manual_seed(self.seed)

    def once(self, key: str, work: Callable[[], Tensor]) -> Tensor:
        if key not in self.shared:
            self.shared[key] = work()
        return self.shared[key]


Run = Callable[[Task, Region], Tensor | Found]
"""An attack. It gives images for the judge; or what it found, and then a sweep gives near misses more steps."""
