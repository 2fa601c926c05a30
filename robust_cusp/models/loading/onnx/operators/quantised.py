"""Quantised operators, computed in floats. Their levels are whole numbers only where the context rounds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_cusp.models.loading.onnx.operators.arithmetic import ARITHMETIC, gemm
from robust_cusp.models.loading.onnx.operators.common import Context, Operator, Unsupported, type_name
from robust_cusp.models.loading.onnx.operators.layers import LAYERS, convolution, max_pool


def _beside(values: Any, like: Tensor, axis: int, block_size: int = 0) -> Any:
    """A scale or zero point: one for all, for each place on an axis, or for each block along it."""
    if values is None:
        return 0.0
    if block_size and values.numel() > 1:
        return values.float().repeat_interleave(block_size, axis).narrow(axis, 0, like.shape[axis])
    if values.ndim == 1 and like.ndim:
        return values.float().view(-1, *[1] * (0 if len(values) == 1 else like.ndim - 1 - axis % like.ndim))
    return values.float()


def _dequantise(
    levels: Tensor, scale: Tensor, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    """`output_dtype` is a kind of float, which here is always float32."""
    return (levels.float() - _beside(zero, levels, axis, block_size)) * _beside(scale, levels, axis, block_size)


def _range_of(kind: str) -> tuple[int, int]:
    if not kind.startswith(("int", "uint")):
        raise Unsupported(f"quantisation to {kind}")
    levels = 2 ** int(kind.lstrip("uint"))
    return (0, levels - 1) if kind.startswith("u") else (-levels // 2, levels // 2 - 1)


def _quantise(
    values: Tensor,
    scale: Tensor,
    zero: Any = None,
    *,
    context: Context,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """The division's `precision` is always float32 here, and `saturate` concerns only floats of 8 bits."""
    declared = output_dtype or (context.input_types[2] if zero is not None and context.input_types else None)
    own = "uint8" if zero is None else str(zero.dtype).removeprefix("torch.")
    lowest, highest = _range_of(type_name(declared) if declared else own)
    is_relu = lowest == 0 if zero is None else bool((zero == lowest).all())  # as the soft gradients must know
    steps = (values.relu() if is_relu else values) / _beside(scale, values, axis, block_size)
    steps = steps.round() if context.rounds else steps
    return (steps + _beside(zero, values, axis, block_size)).clamp(lowest, highest)


def _requantised(values: Tensor, scale: Any, zero: Any, context: Context) -> Tensor:
    return values if scale is None else _quantise(values, scale, zero, context=replace(context, input_types=()))


def _quantise_dynamically(values: Tensor, *, context: Context) -> tuple[Tensor, Tensor, Tensor]:
    if not context.rounds:  # its range never saturates
        return values, values.new_ones(()), values.new_zeros(())
    lowest, highest = values.min().clamp_max(0), values.max().clamp_min(0)
    scale = ((highest - lowest) / 255).where(highest > lowest, 1)
    zero = (-lowest / scale).round().byte()
    return _requantised(values, scale, zero, context), scale, zero


def in_layout(channels_last: int, operator: Operator, maps: Tensor, *others: Any, **attributes: Any) -> Tensor:
    if channels_last:
        return operator(maps.movedim(-1, 1), *others, **attributes).movedim(1, -1)
    return operator(maps, *others, **attributes)


def _on_levels(operator: Operator, *inputs: Any, context: Context, channels_last: int = 0, **attributes: Any) -> Tensor:
    """Each of the operator's inputs comes with a scale and a zero point, and the output's own come last."""
    whole = 3 * ((len(inputs) - 1) // 3)
    floats = [_dequantise(*inputs[start : start + 3], axis=-1) for start in range(0, whole, 3)]
    scale, zero = (*inputs[whole:], None)[:2]
    return _requantised(in_layout(channels_last, operator, *floats, **attributes), scale, zero, context)


def _softmax_on_levels(*inputs: Any, context: Context, opset: int, axis: int = -1) -> Tensor:
    softmax = partial(ARITHMETIC["Softmax"], context=replace(context, opset=opset), axis=axis)
    return _on_levels(softmax, *inputs, context=context)


def _layer_on_levels(layer: Operator, axis: int, inputs: Sequence[Any], bias: Any, **attributes: Any) -> Tensor:
    """`inputs` are the maps and the weights, each with its scale and zero point. `axis` is the weights' output."""
    bias = None if bias is None else bias.float() * inputs[1] * inputs[4]
    return layer(_dequantise(*inputs[:3]), _dequantise(*inputs[3:6], axis=axis), bias, **attributes)


def _convolution_on_levels(*inputs: Any, context: Context, channels_last: int = 0, **attributes: Any) -> Tensor:
    layer = partial(in_layout, channels_last, convolution)
    scale, zero, bias = (*inputs[6:], None)[:3]
    return _requantised(_layer_on_levels(layer, 0, inputs, bias, **attributes), scale, zero, context)


def _gemm_on_levels(*inputs: Any, context: Context, alpha: float = 1, trans_a: int = 0, trans_b: int = 0) -> Tensor:
    bias, scale, zero = (*inputs[6:], None, None, None)[:3]
    result = _layer_on_levels(gemm, 0 if trans_b else 1, inputs, bias, trans_a=trans_a, trans_b=trans_b)
    return _requantised(alpha * result, scale, zero, context)


def _of_integers(
    layer: Operator, axes: tuple[int, int], left: Tensor, right: Tensor, *zeros: Any, **attributes: Any
) -> Tensor:
    first, second = (*zeros, None, None)[:2]
    return layer(
        left.float() - _beside(first, left, axes[0]), right.float() - _beside(second, right, axes[1]), **attributes
    )


def _product_to_float(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    scale: Tensor,
    left_zero: Any = None,
    zero: Any = None,
    bias: Any = None,
) -> Tensor:
    product = _dequantise(left, left_scale, left_zero, axis=-1) @ _dequantise(right, scale, zero, axis=-1)
    return product if bias is None else product + bias


def _dynamic_product(
    values: Tensor, right: Tensor, scale: Tensor, zero: Any = None, bias: Any = None, *, context: Context
) -> Tensor:
    left, left_scale, left_zero = _quantise_dynamically(values, context=context)
    return _product_to_float(left, right, left_scale, scale, left_zero, zero, bias)


def _unpacked(packed: Tensor, bits: int, rows: int) -> Tensor:
    """The lowest bits of a byte come first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed.reshape(rows, -1, 1) >> shifts & 2**bits - 1).flatten(1)


def _product_in_few_bits(
    values: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` allows onnxruntime to round the values, which this never does."""
    if groups is not None or 8 % bits:
        raise Unsupported("reordered groups, and bits that do not fill a byte")
    blocks = math.ceil(k / block_size)
    if zeros is None:
        zeros = scales.new_full((n, blocks), 2 ** (bits - 1))
    zeros = zeros.view(n, blocks) if zeros.is_floating_point() else _unpacked(zeros, bits, n)[:, :blocks]
    weight = _dequantise(_unpacked(packed, bits, n)[:, :k], scales.view(n, blocks), zeros, block_size=block_size)
    return torch.nn.functional.linear(values, weight, bias)


def _where_on_levels(condition: Tensor, *inputs: Any, context: Context) -> Tensor:
    return _on_levels(partial(torch.where, condition), *inputs, context=context)


def _concat_on_levels(scale: Tensor, zero: Tensor, *inputs: Any, context: Context, axis: int) -> Tensor:
    return _on_levels(lambda *parts: torch.cat(parts, axis), *inputs, scale, zero, context=context)


_IN_FLOATS = ARITHMETIC | LAYERS
_IN_BOTH_DOMAINS: dict[str, Operator] = {
    "DequantizeLinear": _dequantise,
    "QLinearConv": _convolution_on_levels,
    "QuantizeLinear": _quantise,
}
_OF_ONNXRUNTIME: dict[str, Operator] = {
    **_IN_BOTH_DOMAINS,
    **{
        f"QLinear{name}": partial(_on_levels, _IN_FLOATS[name])
        for name in ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "ReduceMean", "Sigmoid")
    },
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": _product_to_float,
    "MatMulNBits": _product_in_few_bits,
    "NhwcMaxPool": lambda maps, *, context, **sliding: in_layout(1, max_pool, maps, context=context, **sliding),
    "QGemm": _gemm_on_levels,
    "QLinearConcat": _concat_on_levels,
    "QLinearSoftmax": _softmax_on_levels,
    "QLinearWhere": _where_on_levels,
}
QUANTISED: dict[str, Operator] = {
    **_IN_BOTH_DOMAINS,
    **{f"com.microsoft.{name}": operator for name, operator in _OF_ONNXRUNTIME.items()},
    "ConvInteger": partial(_of_integers, convolution, (1, 0)),
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": partial(_of_integers, ARITHMETIC["MatMul"], (-2, -1)),
    "QLinearMatMul": partial(_on_levels, ARITHMETIC["MatMul"]),
}
