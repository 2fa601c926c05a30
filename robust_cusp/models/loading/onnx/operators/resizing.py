"""Resize, as one matrix of weights for each axis."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.loading.onnx.operators.common import Context, Operator, chosen, listed

_ROUNDINGS = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class Method:
    """Resize's attributes."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0.0


@dataclass(frozen=True)
class Axis:
    size: int
    resized: int
    scale: float
    start: float
    end: float
    """Of the part that is cropped, as shares."""

    def places(self, transformation: str) -> np.ndarray:
        """Where each new value lies among the old. In float32, so that ties fall as in onnxruntime."""
        new, scale, last = np.arange(self.resized, dtype=np.float32), np.float32(self.scale), self.size - 1
        centred, spread = (new + 0.5) / scale - 0.5, max(1, self.resized - 1)
        cropped = self.start * last + new * (self.end - self.start) * last / spread
        choices = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + self.size / 2 * (1 - self.resized / (scale * self.size)),
            "pytorch_half_pixel": centred if self.resized > 1 else new,
            "tf_half_pixel_for_nn": centred + 0.5,
            "align_corners": new * last / spread,
            "asymmetric": new / scale,
            _CROP: cropped if self.resized > 1 else new + (self.start + self.end) * last / 2,
        }
        return chosen("coordinate_transformation_mode", transformation, choices)


def _cubic(distances: np.ndarray, a: float) -> np.ndarray:
    """Keys' kernel."""
    near, far = ((a + 2) * distances - a - 3) * distances**2 + 1, a * (distances - 1) * (distances - 2) ** 2
    return np.select([distances <= 1, distances < 2], [near, far])


@lru_cache(maxsize=64)
def _matrix(axis: Axis, method: Method) -> np.ndarray:
    """(new, old). A row beyond a crop's edge is zero."""
    places = axis.places(method.coordinate_transformation_mode)
    if method.mode == "nearest":
        nearest = chosen("nearest_mode", method.nearest_mode, _ROUNDINGS)(places).clip(0, axis.size - 1)
        matrix = np.eye(axis.size)[nearest.astype(int)]
    else:
        stretch = max(1, 1 / axis.scale) if method.antialias else 1
        margin = 0 if method.exclude_outside else math.ceil(2 * stretch) + 1
        taps = np.arange(-margin, axis.size + margin)
        distances = np.abs(places[:, None] - taps) / stretch
        kernels = {"linear": np.maximum(0, 1 - distances), "cubic": _cubic(distances, method.cubic_coeff_a)}
        weights = chosen("mode", method.mode, kernels)
        weights /= weights.sum(axis=1, keepdims=True).clip(1e-12)
        matrix = weights @ np.eye(axis.size)[taps.clip(0, axis.size - 1)]  # the edge's value goes on outside
    if method.coordinate_transformation_mode == _CROP:
        matrix[(places < 0) | (places > axis.size - 1)] = 0
    return matrix.astype(np.float32)


def _sizes_and_scales(old: np.ndarray, scales: Any, sizes: Any, policy: str) -> tuple[np.ndarray, np.ndarray]:
    if not sizes:
        return (np.float32(scales) * old.astype(np.float32)).astype(int), np.array(scales)
    if policy == "stretch":
        return np.array(sizes), sizes / old
    scale = chosen("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})(sizes / old)
    return (scale * old + 0.5).astype(int), np.full(len(old), scale)


def _resize(
    values: Tensor,
    *inputs: Any,
    context: Context,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Tensor:
    if context.opset < 11:
        return _upsample(values, *inputs, **attributes)
    crop, scales, sizes = map(listed, (*inputs, None, None, None)[:3])
    return resized(values, Method(**attributes), axes, crop, scales, sizes, keep_aspect_ratio_policy)


def _upsample(values: Tensor, factors: Any = None, *, mode: str = "nearest", scales: Any = None) -> Tensor:
    scales = listed(factors, scales)
    method = Method(mode, "asymmetric", nearest_mode="ceil" if min(scales) < 1 else "floor")
    return resized(values, method, scales=scales)


def resized(
    values: Tensor,
    method: Method,
    axes: Any = None,
    crop: Any = None,
    scales: Any = None,
    sizes: Any = None,
    policy: str = "stretch",
) -> Tensor:
    axes = axes or list(range(values.ndim))
    old, is_cropped = np.array(values.shape)[axes], method.coordinate_transformation_mode == _CROP
    starts, ends = np.reshape(crop, (2, -1)) if is_cropped else (np.zeros(len(axes)), np.ones(len(axes)))
    columns = (old, *_sizes_and_scales(old, scales, sizes, policy), starts, ends)
    result, inside = values.float(), torch.ones((), dtype=torch.bool, device=values.device)
    for number, *measures in zip(axes, *(column.tolist() for column in columns), strict=True):
        axis = Axis(*measures)
        if axis != Axis(axis.size, axis.size, 1, 0, 1):
            matrix = torch.from_numpy(_matrix(axis, method)).to(values.device)
            result = functional.linear(result.movedim(number, -1), matrix).movedim(-1, number)
            inside = inside & matrix.any(dim=1).view(-1, *[1] * (values.ndim - 1 - number % values.ndim))
    result = result.where(inside, method.extrapolation_value) if is_cropped else result
    return result if values.is_floating_point() else result.round().to(values.dtype)


RESIZING: dict[str, Operator] = {"Resize": _resize, "Upsample": _upsample}
