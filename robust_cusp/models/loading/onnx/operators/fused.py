"""The operators into which onnxruntime's optimisers fuse others."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.loading.onnx.operators.arithmetic import ARITHMETIC, gemm
from robust_cusp.models.loading.onnx.operators.common import Context, Operator, Unsupported, chosen
from robust_cusp.models.loading.onnx.operators.layers import convolution, layer_norm

_PARAMETERS = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}


def _plus(values: Tensor, *others: Tensor | None) -> Tensor:
    return sum((other for other in others if other is not None), start=values)


def _activated(values: Tensor, activation: str | None, parameters: Any) -> Tensor:
    if activation is None:
        return values
    named = dict(zip(_PARAMETERS.get(activation, ()), parameters or (), strict=True))
    return chosen("activation", activation, ARITHMETIC)(values, **named)


def _convolution(
    maps: Tensor,
    weight: Tensor,
    bias: Any = None,
    added: Any = None,
    *,
    activation: str | None = None,
    activation_params: Any = None,
    **attributes: Any,
) -> Tensor:
    return _activated(_plus(convolution(maps, weight, bias, **attributes), added), activation, activation_params)


def _gemm(*inputs: Any, activation: str, **attributes: Any) -> Tensor:
    own = {name: attributes.pop(name) for name in list(attributes) if name.startswith("activation_")}
    parameters = {name.removeprefix("activation_"): value for name, value in own.items()}
    return chosen("activation", activation, ARITHMETIC)(gemm(*inputs, **attributes), **parameters)


def _product(
    left: Tensor,
    right: Tensor,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    def arranged(values: Tensor, by_batch: int, transposed: int) -> Tensor:
        values = values.movedim(0, -2) if by_batch else values
        return values.mT if transposed and values.ndim > 1 else values

    return alpha * (arranged(left, trans_batch_a, trans_a) @ arranged(right, trans_batch_b, trans_b))


def _rms_norm(values: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(values, values.shape[axis:], eps=epsilon) * scale


def _skip_layer_norm(
    values: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Any = None,
    bias: Any = None,
    *,
    context: Context,
    epsilon: float = 1e-12,
) -> tuple[Tensor, None, None, Tensor]:
    """The two outputs in the middle serve only training."""
    total = _plus(values, skip, bias)
    return layer_norm(total, scale, shift, context=replace(context, outputs=1), epsilon=epsilon), None, None, total


def _skip_rms_norm(
    values: Tensor, skip: Tensor, scale: Tensor, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, None, None, Tensor]:
    total = _plus(values, skip, bias)
    return _rms_norm(total, scale, epsilon=epsilon), None, None, total


def _heads_attending(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Any = None,
    mask: Any = None,
    added: Any = None,
    *cache: Any,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> Tensor:
    parts = [queries, keys, values]
    if any(one is not None for one in (mask, *cache)) or any(part.ndim != 3 for part in parts):
        raise Unsupported("fused attention with a mask, a cache or packed heads")
    if bias is not None:
        parts = list(map(torch.add, parts, bias.split([part.shape[-1] for part in parts])))
    queries, keys, values = (part.unflatten(-1, (num_heads, -1)).transpose(1, 2) for part in parts)
    attended = functional.scaled_dot_product_attention(
        queries, keys, values, added, is_causal=bool(unidirectional), scale=scale or None
    )
    return attended.transpose(1, 2).flatten(2)


def _attention(
    tokens: Tensor,
    weight: Tensor,
    bias: Any = None,
    mask: Any = None,
    past: Any = None,
    added: Any = None,
    *,
    qkv_hidden_sizes: Any = None,
    **attributes: Any,
) -> Tensor:
    queries, keys, values = (tokens @ weight).split(qkv_hidden_sizes or weight.shape[1] // 3, dim=-1)
    return _heads_attending(queries, keys, values, bias, mask, added, past, **attributes)


_OF_ONNXRUNTIME: dict[str, Operator] = {
    "Attention": _attention,
    "BiasGelu": lambda values, bias: functional.gelu(values + bias),
    "FastGelu": lambda values, bias=None: functional.gelu(_plus(values, bias), approximate="tanh"),
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _product,
    "Gelu": lambda values: functional.gelu(values),
    "MultiHeadAttention": _heads_attending,
    "QuickGelu": lambda values, *, alpha=1.702: values * (alpha * values).sigmoid(),
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
FUSED: dict[str, Operator] = {
    **{f"com.microsoft.{name}": operator for name, operator in _OF_ONNXRUNTIME.items()},
    "SimplifiedLayerNormalization": _rms_norm,
}
