"""ONNX operators in torch: inputs by position, attributes by name. Quantised ones saturate, but do not round."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Operator = Callable[..., Any]
_TYPES = {2: torch.uint8, 3: torch.int8, 6: torch.int32, 7: torch.int64, 9: torch.bool}


def _listed(values: Any, default: Any = None) -> Any:
    """Later opsets take as an input what earlier ones took as an attribute."""
    return default if values is None else values.tolist() if isinstance(values, Tensor) else list(values)


def _margins(maps: Tensor, kernel: Sequence[int], given: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Before and after, for each spatial axis."""
    rank, mode = len(kernel), given.get("auto_pad", "")
    if not mode.startswith("SAME"):
        pads = given.get("pads", [0] * 2 * rank)
        return pads[:rank], pads[rank:]
    geometry = zip(
        maps.shape[2:], kernel, given.get("strides", [1] * rank), given.get("dilations", [1] * rank), strict=True
    )
    totals = [
        max(0, (math.ceil(size / step) - 1) * step + (side - 1) * gap + 1 - size) for size, side, step, gap in geometry
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def _padded(values: Tensor, before: Sequence[int], after: Sequence[int], **how: Any) -> Tensor:
    return functional.pad(
        values, [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair], **how
    )


def _conv(maps: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **given: Any) -> Tensor:
    before, after = _margins(maps, weight.shape[2:], given)
    maps, padding = (maps, before) if before == after else (_padded(maps, before, after), 0)
    convolve = getattr(functional, f"conv{maps.ndim - 2}d")
    return convolve(maps, weight, bias, given.get("strides", 1), padding, given.get("dilations", 1), group)


def _pool(kind: str, maps: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **given: Any) -> Tensor:
    before, after = _margins(maps, kernel_shape, given)
    more = {"dilation": given.get("dilations", 1)} if kind == "max" else {}
    pool = getattr(functional, f"{kind}_pool{maps.ndim - 2}d")
    pooled = partial(pool, kernel_size=kernel_shape, stride=given.get("strides", 1), ceil_mode=bool(ceil_mode), **more)
    if not any(before + after):
        return pooled(maps)
    result = pooled(_padded(maps, before, after, value=-math.inf if kind == "max" else 0.0))
    if kind == "max" or given.get("count_include_pad"):
        return result
    return result / pooled(_padded(torch.ones_like(maps[:1, :1]), before, after))


def _gemm(left: Tensor, right: Tensor, added: Any = None, *, alpha: float = 1, beta: float = 1, **given: Any) -> Tensor:
    product = (left.T if given.get("transA") else left) @ (right.T if given.get("transB") else right)
    return alpha * product if added is None else alpha * product + beta * added


def _divide(left: Tensor, right: Tensor, **_: Any) -> Tensor:
    return left.div(right, rounding_mode=None if left.is_floating_point() else "trunc")


def _softmax(function: Operator, values: Tensor, *, opset: int, axis: int | None = None, **_: Any) -> Tensor:
    if opset >= 13:
        return function(values, -1 if axis is None else axis)
    return function(values.flatten(1 if axis is None else axis), -1).reshape(values.shape)


def _reduce(function: Operator, values: Tensor, listed: Any = None, *, keepdims: int = 1, **given: Any) -> Tensor:
    axes = _listed(listed, given.get("axes")) or list(range(values.ndim))
    return function(values, dim=axes, keepdim=bool(keepdims))


def _reshape(values: Tensor, shape: Tensor, *, allowzero: int = 0, **_: Any) -> Tensor:
    return values.reshape(
        [side or (0 if allowzero else values.shape[axis]) for axis, side in enumerate(shape.tolist())]
    )


def _unsqueeze(values: Tensor, listed: Any = None, **given: Any) -> Tensor:
    axes = _listed(listed, given.get("axes"))
    return reduce(Tensor.unsqueeze, sorted(axis % (values.ndim + len(axes)) for axis in axes), values)


def _slice(values: Tensor, *inputs: Any, **given: Any) -> Tensor:
    named = given | {name: _listed(one) for name, one in zip(("starts", "ends", "axes", "steps"), inputs, strict=False)}
    count = len(named["starts"])
    axes, steps = named.get("axes") or range(count), named.get("steps") or [1] * count
    for axis, start, end, step in zip(axes, named["starts"], named["ends"], steps, strict=True):
        kept = range(values.shape[axis])[start:end:step]
        values = values.index_select(axis, torch.tensor(kept, dtype=torch.long, device=values.device))
    return values


def _gather(values: Tensor, indices: Tensor, *, axis: int = 0, **_: Any) -> Tensor:
    return values[(slice(None),) * (axis % values.ndim) + (indices.long(),)]


def _split(values: Tensor, sizes: Any = None, *, outputs: int, axis: int = 0, **given: Any) -> tuple[Tensor, ...]:
    return values.split(_listed(sizes, given.get("split")) or math.ceil(values.shape[axis] / outputs), axis)


def _pad(values: Tensor, listed: Any = None, filling: Any = None, axes: Any = None, **given: Any) -> Tensor:
    pads, axes = _listed(listed, given.get("pads")), [axis % values.ndim for axis in _listed(axes, range(values.ndim))]
    before, after = (
        [dict(zip(axes, half, strict=True)).get(axis, 0) for axis in range(values.ndim)]
        for half in (pads[: len(axes)], pads[len(axes) :])
    )
    if (mode := given.get("mode", "constant")) == "constant":
        return _padded(values, before, after, value=float(given.get("value", 0) if filling is None else filling))
    return _padded(values, before[2:], after[2:], mode={"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _resize(maps: Tensor, *inputs: Any, mode: str = "nearest", **given: Any) -> Tensor:
    last = next(one for one in reversed(inputs) if one is not None and one.numel())
    size = (
        last[-2:] * torch.tensor(maps.shape[2:], device=last.device) if last.is_floating_point() else last[-2:]
    ).long()
    if mode == "nearest":
        return functional.interpolate(maps, size.tolist())
    corners = given.get("coordinate_transformation_mode") == "align_corners"
    return functional.interpolate(
        maps, size.tolist(), None, f"bi{mode}", corners, antialias=bool(given.get("antialias"))
    )


def _clip(values: Tensor, low: Any = None, high: Any = None, **given: Any) -> Tensor:
    low, high = float(given.get("min", -math.inf) if low is None else low), given.get("max") if high is None else high
    values = values.relu() if low == 0 else values.clamp_min(low)  # which the soft gradients must know as a ReLU
    return values if high is None else values.clamp_max(high)


def _along(values: Any, like: Tensor, axis: int) -> Any:
    """A scale or zero point, which may be one for each channel."""
    if values is None:
        return 0.0
    return values.float().view(
        [-1 if side == axis % like.ndim else 1 for side in range(like.ndim)] if like.ndim else []
    )


def _dequantise(levels: Tensor, scale: Tensor, zero: Any = None, *, axis: int = 1, **_: Any) -> Tensor:
    return (levels.float() - _along(zero, levels, axis)) * _along(scale, levels, axis)


def _quantise(values: Tensor, scale: Tensor, zero: Any = None, *, axis: int = 1, **_: Any) -> Tensor:
    allowed = torch.iinfo(torch.uint8 if zero is None else zero.dtype)
    is_relu = zero is None or bool((zero.float() == allowed.min).all())
    levels = (values.relu() if is_relu else values) / _along(scale, values, axis) + _along(zero, values, axis)
    return levels.clamp(allowed.min, allowed.max)


def _on_levels(name: str, *inputs: Any, **given: Any) -> Tensor:
    """Each of the operator's inputs comes with a scale and a zero point, and the output's own come last."""
    floats = [_dequantise(*inputs[start : start + 3], axis=-1) for start in range(0, len(inputs) - 2, 3)]
    return _quantise(OPERATORS[name](*floats, **given), *inputs[-2:])


def _layer_on_levels(
    layer: Operator, axis: int, inputs: Sequence[Any], bias: Any, out: Sequence[Any], **given: Any
) -> Tensor:
    bias = None if bias is None else bias.float() * inputs[1] * inputs[4]
    result = layer(_dequantise(*inputs[:3]), _dequantise(*inputs[3:6], axis=axis), bias, **given)
    return _quantise(result, *out) if out and out[0] is not None else result


def _integer(layer: Operator, axis: int, left: Tensor, right: Tensor, *zeros: Any, **given: Any) -> Tensor:
    first, second = (*zeros, None, None)[:2]
    return layer(left.float() - _along(first, left, 0), right.float() - _along(second, right, axis), **given)


def _plain(function: Operator) -> Operator:
    return lambda *inputs, **_: function(*inputs)


_SAME_NAME = (
    "Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Round Sigmoid Sign Sin Sqrt Sub Tanh Where"
)
_OTHER_NAME: dict[str, Operator] = {
    "Equal": torch.eq, "Greater": torch.gt, "Less": torch.lt, "GreaterOrEqual": torch.ge, "LessOrEqual": torch.le,
    "Not": torch.logical_not, "And": torch.logical_and, "Or": torch.logical_or, "IsNaN": torch.isnan,
    "HardSwish": functional.hardswish, "Mish": functional.mish, "Selu": functional.selu,
    "Softplus": functional.softplus, "Identity": lambda x: x, "Dropout": lambda x, *_: x, "CastLike": Tensor.type_as,
    "PRelu": lambda x, slope: x.relu() + slope * x.clamp_max(0),
    "Sum": lambda *xs: sum(xs),
    "Max": lambda *xs: reduce(torch.maximum, xs), "Min": lambda *xs: reduce(torch.minimum, xs),
    "GlobalAveragePool": lambda x: x.mean(dim=tuple(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(dim=tuple(range(2, x.ndim)), keepdim=True),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "Tile": lambda x, times: x.tile(times.tolist()),
    "Range": lambda *ends: torch.arange(*(end.item() for end in ends), device=ends[0].device),
    "DynamicQuantizeLinear": lambda x: (x, x.new_ones(()), x.new_zeros(())),
}  # fmt: skip
_REDUCTIONS: dict[str, Operator] = {
    "Mean": torch.mean, "Sum": torch.sum, "Max": torch.amax, "Min": torch.amin, "L2": torch.linalg.vector_norm,
}  # fmt: skip

OPERATORS: dict[str, Operator] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **{name: _plain(function) for name, function in _OTHER_NAME.items()},
    **{f"Reduce{name}": partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    **{
        f"QLinear{name}": partial(_on_levels, name)
        for name in ("Add", "Mul", "MatMul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(dim=axis, keepdim=bool(keepdims)),
    "AveragePool": partial(_pool, "avg"),
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: functional.batch_norm(
        x, mean, variance, scale, bias, eps=epsilon
    ),
    "Cast": lambda x, to, **_: x.to(_TYPES.get(to, torch.float32)),
    "Clip": _clip,
    "Concat": lambda *xs, axis, **_: torch.cat(xs, axis),
    "Constant": lambda opset, outputs, **value: torch.as_tensor(*value.values()),
    "ConstantOfShape": lambda shape, value=None, **_: (
        (torch.zeros(()) if value is None else value.reshape(())).to(shape.device).expand(shape.tolist())
    ),
    "Conv": _conv,
    "ConvInteger": partial(_integer, _conv, 0),
    "DequantizeLinear": _dequantise,
    "Div": _divide,
    "Elu": lambda x, alpha=1.0, **_: functional.elu(x, alpha),
    "Flatten": lambda x, axis=1, **_: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gelu": lambda x, approximate="none", **_: functional.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5, **_: (alpha * x + beta).clamp(0, 1),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5, **_: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": lambda x, scale, added=None, axis=-1, epsilon=1e-5, **_: functional.layer_norm(
        x, x.shape[axis:], scale, added, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01, **_: functional.leaky_relu(x, alpha),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0, **_: functional.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "MatMulInteger": partial(_integer, _plain(torch.matmul), -1),
    "MaxPool": partial(_pool, "max"),
    "Mod": lambda left, right, fmod=0, **_: left.fmod(right) if fmod else left % right,
    "Pad": _pad,
    "QGemm": lambda *xs, **given: _layer_on_levels(
        _gemm, 0 if given.get("transB") else 1, xs, (*xs, None)[6], xs[7:], **given
    ),
    "QLinearConcat": lambda scale, zero, *xs, **given: _on_levels("Concat", *xs, scale, zero, **given),
    "QLinearConv": lambda *xs, **given: _layer_on_levels(_conv, 0, xs, (*xs, None)[8], xs[6:8], **given),
    "QuantizeLinear": _quantise,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda x, start=0, end=None, **_: torch.tensor(x.shape[start:end], dtype=torch.long, device=x.device),
    "Slice": _slice,
    "Softmax": partial(_softmax, torch.softmax),
    "Split": _split,
    "Squeeze": lambda x, listed=None, axes=None, **_: x.squeeze(_listed(listed, axes) or list(range(x.ndim))),
    "Transpose": lambda x, perm=None, **_: x.permute(perm or list(range(x.ndim))[::-1]),
    "Unsqueeze": _unsqueeze,
}
