"""Operators on single values, reductions and products."""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.loading.onnx.operators.common import (
    Context,
    Operator,
    Unsupported,
    chosen,
    listed,
    torch_type,
    type_name,
)


def _cast(values: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The other attributes concern only floats of 8 bits or fewer."""
    if (name := type_name(to)).startswith(("float8", "float6_", "float4", "int4", "uint4", "int2", "uint2")):
        raise Unsupported(f"casts to {name}")
    return values.to(torch_type(name))


def _clip(values: Tensor, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    low, high = min if low is None else low.item(), max if high is None else high.item()
    if low is not None:
        values = values.relu() if low == 0 else values.clamp_min(low)  # which the soft gradients must know as a ReLU
    return values if high is None else values.clamp_max(high)


def _divide(left: Tensor, right: Tensor) -> Tensor:
    return left.div(right, rounding_mode=None if left.is_floating_point() else "trunc")


def _dropout(
    values: Tensor, share: Any = None, training: Any = None, *, ratio: float = 0.5, seed: int = 0, is_test: int = 1
) -> tuple[Tensor, Tensor]:
    if not is_test or (training is not None and training and (share is None or share > 0)):
        raise Unsupported("dropout in training mode")
    return values, values.new_ones((), dtype=torch.bool).expand_as(values)


def gemm(
    left: Tensor,
    right: Tensor,
    added: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    product = (left.mT if trans_a and left.ndim > 1 else left) @ (right.T if trans_b else right)
    product = product if alpha == 1 else alpha * product
    return product if added is None or not beta else product.add(added, alpha=beta)


def _over_classes(function: Operator, values: Tensor, *, context: Context, axis: int | None = None) -> Tensor:
    if context.opset >= 13:
        return function(values, -1 if axis is None else axis)
    return function(values.flatten(1 if axis is None else axis), -1).reshape(values.shape)


def _hardmax(values: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(values).scatter(axis, values.argmax(dim=axis, keepdim=True), 1)


def _reduced(
    function: Operator,
    values: Tensor,
    given_axes: Any = None,
    *,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    axes = listed(given_axes, axes)
    if not values.ndim or (noop_with_empty_axes and not axes):
        return function(values[None], dim=[0], keepdim=False).to(values.dtype)
    return function(values, dim=axes or list(range(values.ndim)), keepdim=bool(keepdims)).to(values.dtype)


def _extreme(function: Operator, of_nothing: float, values: Tensor, **where: Any) -> Tensor:
    if values.numel():
        return function(values, **where)
    if not values.is_floating_point():
        whole = torch.iinfo(values.dtype) if values.dtype != torch.bool else None
        of_nothing = of_nothing > 0 if whole is None else whole.max if of_nothing > 0 else whole.min
    return torch.full_like(values.sum(**where), of_nothing, dtype=values.dtype)


def _mean(values: Tensor, **where: Any) -> Tensor:
    return values.float().mean(**where)


def _product(values: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % values.ndim for axis in dim), reverse=True):
        values = values.prod(axis, keepdim)
    return values


def _place_of(
    function: Operator, values: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return values.shape[axis] - 1 - function(values.flip(axis), axis, bool(keepdims))
    return function(values, axis, bool(keepdims))


def _top(values: Tensor, count: Any = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Of equal values the first wins. Where they need not be sorted, any order is right."""
    ordered = values.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(part.narrow(axis, 0, k if count is None else int(count)) for part in ordered)


def _cumulative_sum(values: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = int(axis)
    sums = values.flip(along).cumsum(along).flip(along) if reverse else values.cumsum(along)
    return (sums - values if exclusive else sums).to(values.dtype)


def _is_infinite(values: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (values.isneginf() & bool(detect_negative)) | (values.isposinf() & bool(detect_positive))


def _without_attributes(function: Operator) -> Operator:
    return lambda *inputs: function(*inputs)


_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p MatMul Mul Neg Reciprocal "
    "Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
)
_OTHER_NAME: dict[str, Operator] = {
    "Equal": torch.eq, "Greater": torch.gt, "Less": torch.lt, "GreaterOrEqual": torch.ge, "LessOrEqual": torch.le,
    "Not": torch.logical_not, "And": torch.logical_and, "Or": torch.logical_or, "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and, "BitwiseOr": torch.bitwise_or,
    "IsNaN": torch.isnan, "HardSwish": functional.hardswish, "Mish": functional.mish, "Softplus": functional.softplus,
}  # fmt: skip
_REDUCTIONS: dict[str, Operator] = {
    "L1": lambda values, **where: values.abs().sum(**where),
    "L2": torch.linalg.vector_norm,
    "LogSum": lambda values, **where: values.sum(**where).log(),
    "LogSumExp": torch.logsumexp,
    "Max": partial(_extreme, torch.amax, -math.inf),
    "Mean": _mean,
    "Min": partial(_extreme, torch.amin, math.inf),
    "Prod": _product,
    "Sum": torch.sum,
    "SumSquare": lambda values, **where: values.square().sum(**where),
}

ARITHMETIC: dict[str, Operator] = {
    **{name: _without_attributes(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **{name: _without_attributes(function) for name, function in _OTHER_NAME.items()},
    **{f"Reduce{name}": partial(_reduced, function) for name, function in _REDUCTIONS.items()},
    "ArgMax": partial(_place_of, torch.argmax),
    "ArgMin": partial(_place_of, torch.argmin),
    "Cast": _cast,
    "CastLike": lambda values, like, *, saturate=1, round_mode="up": values.to(like.dtype),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "Dropout": _dropout,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": lambda values, *, alpha=1.0: functional.elu(values, alpha),
    "Gelu": lambda values, *, approximate="none": functional.gelu(values, approximate=approximate),
    "Gemm": gemm,
    "Hardmax": partial(_over_classes, _hardmax),
    "HardSigmoid": lambda values, *, alpha=0.2, beta=0.5: (alpha * values + beta).clamp(0, 1),
    "IsInf": _is_infinite,
    "LeakyRelu": lambda values, *, alpha=0.01: functional.leaky_relu(values, alpha),
    "LogSoftmax": partial(_over_classes, torch.log_softmax),
    "Max": lambda *operands: reduce(torch.maximum, operands),
    "Mean": lambda *operands: reduce(torch.add, operands) / len(operands),
    "Min": lambda *operands: reduce(torch.minimum, operands),
    "Mod": lambda left, right, *, fmod=0: chosen("fmod", fmod, {0: torch.remainder, 1: torch.fmod})(left, right),
    "Pow": lambda base, exponent: base.pow(exponent).to(base.dtype),
    "PRelu": lambda values, slope: values.relu() + slope * values.clamp_max(0),
    "Selu": lambda values, *, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(values, alpha),
    "Softmax": partial(_over_classes, torch.softmax),
    "Sum": lambda *operands: reduce(torch.add, operands),
    "TopK": _top,
}
