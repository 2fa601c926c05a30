"""Convolutions, pooling and normalisation."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.loading.onnx.operators.common import Context, Operator, Unsupported, chosen
from robust_cusp.models.loading.onnx.operators.shapes import padded


@dataclass(frozen=True)
class Window:
    """How a kernel slides. Each list has a value for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    overhang: list[int]
    """How far the last window reaches beyond the padding."""

    @classmethod
    def over(
        cls,
        maps: Tensor,
        *,
        kernel_shape: list[int],
        strides: Any = None,
        dilations: Any = None,
        pads: Any = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> "Window":
        sizes, rank = np.array(maps.shape[2:]), len(kernel_shape)
        steps, gaps = np.array(strides or [1] * rank), np.array(dilations or [1] * rank)
        reach = (np.array(kernel_shape) - 1) * gaps + 1
        before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
        overhang = 0 * sizes
        if auto_pad not in ("NOTSET", "VALID"):
            before, after = _halves(np.maximum(0, (-(-sizes // steps) - 1) * steps + reach - sizes), auto_pad)
        elif ceil_mode:
            last_start = -(-(sizes + before + after - reach) // steps) * steps
            last_start = np.where(last_start < sizes + before, last_start, last_start - steps)  # not in the padding
            overhang = np.maximum(0, last_start + reach - sizes - before - after)
        return cls(list(kernel_shape), *(one.tolist() for one in (steps, gaps, before, after, overhang)))

    @property
    def far_side(self) -> list[int]:
        return [after + more for after, more in zip(self.after, self.overhang, strict=True)]


def _halves(totals: np.ndarray, auto_pad: str) -> tuple[np.ndarray, np.ndarray]:
    less, more = totals // 2, totals - totals // 2
    return chosen("auto_pad", auto_pad, {"SAME_UPPER": (less, more), "SAME_LOWER": (more, less)})


def _in_rank(name: str, maps: Tensor) -> Operator:
    return getattr(functional, f"{name}{maps.ndim - 2}d")


def convolution(maps: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **sliding: Any) -> Tensor:
    sliding.setdefault("kernel_shape", weight.shape[2:])
    window = Window.over(maps, **sliding)
    if window.before == window.after:
        return _in_rank("conv", maps)(maps, weight, bias, window.strides, window.before, window.dilations, group)
    maps = padded(maps, window.before, window.after)
    return _in_rank("conv", maps)(maps, weight, bias, window.strides, 0, window.dilations, group)


def _transposed_convolution(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    strides: Any = 1,
    dilations: Any = 1,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    output_padding: Any = 0,
    output_shape: Any = None,
) -> Tensor:
    whole = _in_rank("conv_transpose", maps)(maps, weight, None, strides, 0, 0, group, dilations)
    rank = maps.ndim - 2
    before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] if output_shape else np.array(maps.shape[2:]) * strides
        excess = np.array(whole.shape[2:]) + output_padding - wanted
        before = _halves(np.maximum(0, excess), "SAME_UPPER" if auto_pad == "SAME_UPPER" else "SAME_LOWER")[0]
        after = excess - before
    result = padded(whole, (-before).tolist(), (output_padding - after).tolist())
    return result if bias is None else result + bias.view(-1, *[1] * rank)


def max_pool(maps: Tensor, *, context: Context, storage_order: int = 0, **sliding: Any) -> Any:
    window = Window.over(maps, **sliding)
    pool = partial(
        _in_rank("max_pool", maps), kernel_size=window.kernel, stride=window.strides, dilation=window.dilations
    )
    framed = padded(maps.float(), window.before, window.far_side, -math.inf)
    if context.outputs == 1:
        return pool(framed).to(maps.dtype)
    largest, places = pool(framed, return_indices=True)
    numbers = torch.arange(maps.numel(), device=maps.device)
    if storage_order:  # the first spatial axis counts fastest
        numbers = numbers.view(*maps.shape[:2], *maps.shape[:1:-1]).permute(0, 1, *range(maps.ndim - 1, 1, -1))
    numbers = padded(numbers.reshape(maps.shape), window.before, window.far_side)
    return largest.to(maps.dtype), numbers.flatten(2).gather(2, places.flatten(2)).view_as(places)


def _window_means(maps: Tensor, window: Window) -> Tensor:
    if max(window.dilations) == 1:
        return _in_rank("avg_pool", maps)(maps, window.kernel, window.strides)
    channels = maps.shape[1]
    weight = maps.new_full((channels, 1, *window.kernel), 1 / math.prod(window.kernel))
    return _in_rank("conv", maps)(maps, weight, None, window.strides, 0, window.dilations, channels)


def _average_pool(maps: Tensor, *, count_include_pad: int = 0, **sliding: Any) -> Tensor:
    window = Window.over(maps, **sliding)
    means = _window_means(padded(maps, window.before, window.far_side), window)
    if not any(window.overhang if count_include_pad else window.before + window.far_side):
        return means
    counted = padded(torch.ones_like(maps[:1, :1]), window.before, window.after, count_include_pad)
    return means / _window_means(padded(counted, [0] * len(window.kernel), window.overhang), window)


def _spatial_axes(maps: Tensor) -> tuple[int, ...]:
    return tuple(range(2, maps.ndim))


def _batch_norm(
    maps: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    context: Context,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """`momentum` acts only in training."""
    if training_mode or context.outputs > 1 or not spatial:
        raise Unsupported("batch norm in training mode, or for each position")
    return functional.batch_norm(maps, mean, variance, scale, bias, eps=epsilon)


def layer_norm(
    values: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    context: Context,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    """`stash_type` is the precision of the statistics, which here is always float32."""
    shape = values.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        result = functional.layer_norm(values, shape, scale, bias, epsilon)
    else:
        result = functional.layer_norm(values, shape, eps=epsilon) * scale + (0 if bias is None else bias)
    if context.outputs == 1:
        return result
    variance, mean = torch.var_mean(values, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return result, mean, (variance + epsilon).rsqrt()


def _local_response_norm(
    maps: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    """With an even size, ONNX's window lies one channel later than torch's."""
    return functional.local_response_norm(maps.flip(1), size, alpha, beta, bias).flip(1)


def _sampled(
    maps: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    torch_mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(maps, grid, torch_mode, padding_mode, bool(align_corners))


LAYERS: dict[str, Operator] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": convolution,
    "ConvTranspose": _transposed_convolution,
    "GlobalAveragePool": lambda maps: maps.mean(_spatial_axes(maps), keepdim=True),
    "GlobalLpPool": lambda maps, *, p=2: torch.linalg.vector_norm(maps, p, _spatial_axes(maps), keepdim=True),
    "GlobalMaxPool": lambda maps: maps.amax(_spatial_axes(maps), keepdim=True),
    "GridSample": _sampled,
    "InstanceNormalization": lambda maps, scale, bias, *, epsilon=1e-5: functional.instance_norm(
        maps, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": layer_norm,
    "LpNormalization": lambda values, *, axis=-1, p=2: functional.normalize(values, p, axis),
    "LRN": _local_response_norm,
    "MaxPool": max_pool,
}
