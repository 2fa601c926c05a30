"""Float twins of torch's quantised operators."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.views.repairs.tape import Step

_AS_THEY_ARE = {"quantize_per_tensor", "quantize_per_tensor_dynamic", "quantize_per_channel", "dequantize"}
# How many leading arguments the float operator shares; the rest are the output's scale and zero point.
_SHARED = {
    "add": 2, "mul": 2, "matmul": 2, "cat": 2, "hardswish": 1, "sigmoid": 1, "relu6": 1, "leaky_relu": 2, "softmax": 2,
    "layer_norm": 5, "group_norm": 5, "prelu": 2,
}  # fmt: skip


def is_quantised(step: Step) -> bool:
    return step.operator.namespace == "quantized" or step.name in _AS_THEY_ARE or step.name.startswith("quantized_")


def float_twin(step: Step, arguments: list[Any], unpacked: dict[Any, Any]) -> Tensor:
    """It saturates as the operator does, but does not round."""
    name = step.name.removesuffix("_fp16").removesuffix("_dynamic") if step.name not in _AS_THEY_ARE else step.name
    result = _unfused(name.removesuffix("_relu").removesuffix("_scalar"), arguments, unpacked)
    result, real = result.relu() if name.endswith("_relu") else result, step.results[0].tensor
    if not real.is_quantized or real.qscheme() != torch.per_tensor_affine:
        return result
    levels = torch.iinfo(real.dtype)
    low, high = ((level - real.q_zero_point()) * real.q_scale() for level in (levels.min, levels.max))
    # A floor of zero is a ReLU, which the soft gradients must know as such.
    return (
        (result if name.endswith("_relu") else result.relu()).clamp_max(high) if low == 0 else result.clamp(low, high)
    )


def _unfused(name: str, arguments: list[Any], unpacked: dict[Any, Any]) -> Tensor:
    first = arguments[0]
    if name in _AS_THEY_ARE:
        return first.clone()
    if name.startswith("quantized_max_pool"):
        return getattr(torch, name.removeprefix("quantized_"))(*arguments)
    if name.startswith("batch_norm"):
        weight, bias, mean, variance, epsilon = arguments[1:6]
        return functional.batch_norm(first, mean, variance, weight, bias, eps=epsilon)
    if name in _SHARED:
        return getattr(torch.ops.aten, name)(*arguments[: _SHARED[name]])
    packed: Any = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
    if hash(packed) not in unpacked:
        weight, bias = torch.ops.quantized.linear_unpack(packed) if name == "linear" else packed.unpack()
        unpacked[hash(packed)] = weight.dequantize(), None if bias is None else bias.detach(), packed
    weight, bias, _ = unpacked[hash(packed)]
    if name == "linear":
        return functional.linear(first, weight, bias)
    geometry = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
    maps = getattr(functional, name.removesuffix("_add"))(first, weight, bias, *geometry)
    return maps + arguments[1] if name.endswith("_add") else maps
