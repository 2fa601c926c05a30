"""Uncertainty scores. Larger always means more suspicious."""

from collections.abc import Callable

from torch import Tensor

from robust_cusp.models.output import Output

Score = Callable[[Output], Tensor]
