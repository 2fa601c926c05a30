"""Any function from a NumPy batch to scores, labels or class names, such as the client of a service."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_cusp.data.classes import places
from robust_cusp.errors import CallFailed, UnreadableAnswer, first_line, place_of
from robust_cusp.models.answers import NO_ANSWER

FORM = (
    "It must take a float32 NumPy batch (N, C, H, W) from 0 to 1, and return scores (N, K), or labels (N,) as numbers "
    "or class names. To attack torch code through its gradients, put it in a torch.nn.Module."
)
_MOST_UNKNOWN_NAMES = 8


@dataclass
class Service:
    function: Callable[[np.ndarray], Any]
    class_names: tuple[str, ...] = ()
    unknown_names: list[str] = field(default_factory=list)
    """The first few of its answers that name no class."""
    width: int | None = None
    """How many values it gives for an image."""

    def __call__(self, images: Tensor) -> Tensor:
        try:
            answer = self.function(images.detach().cpu().numpy())
        except Exception as error:
            raise CallFailed(f"The model failed ({first_line(error)}{place_of(error)}).") from error
        try:
            values = self._numbers(answer, len(images))
        except (TypeError, ValueError) as error:
            raise UnreadableAnswer(f"The model's answer is no table of numbers ({first_line(error)}).") from error
        values = values.reshape(1, -1) if len(images) == 1 and values.ndim < 2 else values
        width = values.size // len(images)
        if values.shape[:1] != images.shape[:1] or not width or self.width not in (None, width):
            usual = f" with {self.width} value{'s' * (self.width > 1)}" if self.width else ""
            raise UnreadableAnswer(
                f"For {len(images)} images the model returned shape {values.shape}, not a row for each{usual}."
            )
        self.width = width
        # Among scores, a gap is a class that did not make the top few.
        return torch.from_numpy(np.where(np.isnan(values), -np.inf, values) if width > 1 else values)

    def _numbers(self, answer: Any, images: int) -> np.ndarray:
        values = np.asarray(answer.detach().cpu() if isinstance(answer, Tensor) else answer)
        if values.size == images and any(isinstance(value, str | bytes) for value in values.flat):
            values = np.array([self._label(value) for value in values.flat])
        return values.astype(np.int64 if values.dtype.kind in "biu" else np.float32)

    def _label(self, answer: Any) -> float:
        if answer is None:
            return NO_ANSWER
        name = answer.decode() if isinstance(answer, bytes) else str(answer)
        if name in self.class_names:
            return self.class_names.index(name)
        for place in places([name], self.class_names).values():
            return place
        try:
            return int(name) if name.isdigit() else float(name)
        except ValueError:
            if name not in self.unknown_names and len(self.unknown_names) < _MOST_UNKNOWN_NAMES:
                self.unknown_names.append(name)
            return NO_ANSWER
