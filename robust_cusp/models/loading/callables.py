"""Any function from a NumPy batch to scores or labels, such as the client of a service."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_cusp.errors import InputError, first_line, place_of


@dataclass
class Service:
    function: Callable[[np.ndarray], Any]
    has_answered: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        try:
            answer = self.function(images.detach().cpu().numpy())
            values = np.asarray(answer.detach().cpu() if isinstance(answer, Tensor) else answer)
            values = values.astype(np.int64 if values.dtype.kind in "biu" else np.float32)
        except Exception as error:
            cure = (
                "With --out, its answers so far are kept: repeat the command with the same --out to go on."
                if self.has_answered
                else "It must take a float32 NumPy batch (N, C, H, W) from 0 to 1, and return numbers: scores (N, K) "
                "or labels (N,). To attack torch code through its gradients, put it in a torch.nn.Module."
            )
            raise InputError(f"The model failed ({first_line(error)}{place_of(error)}). {cure}") from error
        values, self.has_answered = values.reshape(1, -1) if len(images) == 1 and values.ndim < 2 else values, True
        if values.shape[:1] != images.shape[:1]:
            raise InputError(f"For {len(images)} images the model returned shape {values.shape}, not a row for each.")
        # Among scores, a gap is a class that did not make the top few.
        return torch.from_numpy(np.where(np.isnan(values), -np.inf, values) if values.size > len(images) else values)
