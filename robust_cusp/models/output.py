"""What one forward pass gives every score."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class Output:
    logits: Tensor
    features: Tensor | None = None
    surrogate: Tensor | None = None
    """CUSP's surrogate before the sigmoid, shaped like a pattern."""
    patterns: Tensor | None = None
    """CUSP's pattern for each class: (K, C, H, W)."""
    confidence: Tensor | None = None
    """The TCP confidence network's estimate, before its sigmoid."""
    evidence: Tensor | None = None
    """Values that rank the classes as the logits do but never flatten out. Attacks climb these if they are given."""
    images: Tensor | None = None
    raw: Any = None
    """Whatever the user's module returned."""
    assumed: Tensor | None = None
    """The class that an attack aims at, so that a score can be lowered for it before it is predicted."""

    @property
    def prediction(self) -> Tensor:
        return self.logits.argmax(dim=1) if self.assumed is None else self.assumed

    @property
    def has_answer(self) -> Tensor:
        """False where a logit is NaN or all are -inf. A logit of +inf is an answer."""
        return self.logits.amax(dim=1) > -math.inf

    @property
    def ranking(self) -> Tensor:
        return self.logits if self.evidence is None else self.evidence

    def map(self, change: Any) -> "Output":
        """Apply `change` to each tensor that has a row for each image."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "patterns"}
        return replace(self, **{name: change(value) for name, value in values.items() if isinstance(value, Tensor)})

    def map_all(self, change: Callable[[Tensor], Tensor]) -> "Output":
        """Also to those in `raw`."""
        return replace(self.map(change), raw=tree_map_only(Tensor, change, self.raw))

    def to(self, device: torch.device | str) -> "Output":
        """With float64 made float32, which every device has."""

        def moved(values: Tensor) -> Tensor:
            return (values.float() if values.dtype == torch.float64 else values).to(device)

        return Output(**{name: tree_map_only(Tensor, moved, value) for name, value in vars(self).items()})


Score = Callable[[Output], Tensor]
"""One number for each image, larger when more suspicious."""
