"""Smooth stand-ins for operators whose gradient is zero or misleads."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robust_cusp.models.views.repairs.tape import Step

Remember = Callable[[Callable[[], Any]], Any]
"""Gives what the function gave at this place in the first pass, so that a stand-in is the same for every batch."""

_OFFSETS = {"round": 0.0, "floor": -0.5, "trunc": -0.5, "ceil": 0.5}
_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
WIDTHS = (0.25, 0.06, 0.015)
"""Of a smooth step, as shares of the mean distance from its threshold. A wide one sees units that are far from
switching, and a narrow one is not misled by those that no allowed change can switch."""
_USUAL_SOFTNESS = 0.06
"""An annealed attack widens the step while its softness is above this, and narrows it below."""
_SIGNS = 3
_STEEP = 10.0


def annealed_width(width: float, softness: float) -> float:
    return width * math.sqrt(softness / _USUAL_SOFTNESS) if softness else width


def for_rounding(step: Step, values: Tensor, *others: Any) -> Tensor | None:
    name = step.name
    if name in _OFFSETS:
        return values + _OFFSETS[name]
    if name == "floor_divide" or (name == "div" and step.arguments.get("rounding_mode")):
        return values / others[0] - 0.5
    if name in ("remainder", "fmod", "frac"):
        return 0 * values + (others[0] if others else 1) / 2
    if name in ("to", "to_copy") and step.inputs[0].is_real and not step.results[0].is_real:
        return values - 0.5
    return values.clone() if "fake_quant" in name or "fq_helper" in name else None


def for_ripple(step: Step, values: Tensor, remember: Remember) -> Tensor | None:
    is_fast = step.name in ("sin", "cos") and remember(lambda: bool(values.std() > math.pi))
    return 0 * values if is_fast else None


def for_threshold(step: Step, remember: Remember, width: float, first: Any, *others: Any) -> Tensor | None:
    """Masks come as floats here, so those that were softened stay so."""
    name = step.name

    def scaled(values: Tensor) -> Tensor:
        typical, narrowest = remember(lambda: _distances(values.detach()))
        return values / max(width * typical, narrowest)

    if name in _COMPARISONS:
        return scaled(_COMPARISONS[name] * (first - others[0])).sigmoid()
    if name in ("sign", "sgn"):
        return scaled(first / 2).tanh()
    if name == "heaviside":
        return scaled(first).sigmoid()
    if name in ("sigmoid", "tanh") and remember(lambda: bool(first.abs().median() > _STEEP)):
        return getattr(torch, name)(scaled(first))
    if name == "where" and first.requires_grad and all(other.abs().max() < 1e4 for other in others):
        return first * others[0] + (1 - first) * others[1]
    if name == "masked_fill" and others[0].requires_grad and abs(others[1]) < 1e4:
        return first + others[0] * (others[1] - first)
    if step.results[0].tensor.dtype == torch.bool and name in ("logical_not", "bitwise_not"):
        return 1 - first
    if step.results[0].tensor.dtype == torch.bool and name in ("logical_and", "bitwise_and"):
        return first * others[0]
    if name == "scatter" and others[1].requires_grad and not isinstance(others[2], Tensor):  # as in one_hot
        axis, index, mark = others[:3]
        places = torch.arange(first.shape[axis], device=first.device).expand_as(first.movedim(axis, -1))
        return first + mark * (-(places.movedim(-1, axis) - index).square() / 2).softmax(dim=axis)
    return None


def _distances(values: Tensor) -> tuple[float, float]:
    """The mean distance from the threshold, and the width below which a step would miss all values. That matters
    where they are whole numbers, or signs already, as in `sign(sign(x) + 0.1)`."""
    distances = values.abs()
    typical = float(distances.mean().clamp_min(1e-12))
    if len(values.unique()) <= _SIGNS:
        return typical, typical
    return typical, float(distances[distances > 0].min()) / 2
