"""Any function from a NumPy batch to scores or labels, such as the client of a service."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_cusp.errors import InputError, first_line, place_of


class ServiceError(InputError):
    """It says nothing about the images, so it must never be read as an answer."""


@dataclass
class Service:
    function: Callable[[np.ndarray], Any]
    gives_labels: bool | None = None
    """None until it has answered."""

    def __call__(self, images: Tensor) -> Tensor:
        try:
            answer = self.function(images.detach().cpu().numpy())
            values = np.asarray(answer.detach().cpu() if isinstance(answer, Tensor) else answer, dtype=np.float32)
        except Exception as error:
            cure = (
                "It must take a float32 NumPy batch (N, C, H, W) from 0 to 1, and return numbers: scores (N, K) or "
                "labels (N,). To attack torch code through its gradients, put it in a torch.nn.Module."
                if self.gives_labels is None
                else "With --out, its answers so far are kept: repeat the command with the same --out to go on."
            )
            raise ServiceError(f"The model failed ({first_line(error)}{place_of(error)}). {cure}") from error
        if values.shape[:1] != images.shape[:1]:
            raise ServiceError(f"For {len(images)} images the model returned shape {values.shape}, not a row for each.")
        if self.gives_labels is None:
            self.gives_labels = values.size == len(images) and not (np.nan_to_num(values) % 1).any()
        if self.gives_labels and (values.size != len(images) or (np.nan_to_num(values) % 1).any()):
            raise ServiceError(
                "The model returned labels at first, and then scores. Let it return a score for each class."
            )
        if self.gives_labels:
            return torch.from_numpy(np.nan_to_num(values, nan=-1)).long()
        # Among scores, a gap is a class that did not make the top few.
        return torch.from_numpy(
            np.where(np.isnan(values), -np.inf, values) if values.size > len(images) else values.copy()
        )
