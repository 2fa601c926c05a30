"""The operators that onnxruntime's fullest optimisation leaves. Their maps have the shape (N, C, H, W), but lie in
memory as (N, C / B, H, W, B), for blocks of B channels."""

from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, ValueInfoProto, helper
from torch import Tensor

from robust_cusp.models.loading.onnx.operators.common import Context, Operator
from robust_cusp.models.loading.onnx.operators.fused import FUSED
from robust_cusp.models.loading.onnx.operators.layers import LAYERS
from robust_cusp.models.loading.onnx.operators.resizing import Method, resized
from robust_cusp.models.loading.onnx.operators.shapes import padded

_DOMAIN = "com.microsoft.nchwc"


@cache
def _block() -> int:
    """It depends on the CPU. onnxruntime pads four channels to one block."""
    node = helper.make_node("ReorderInput", ["maps"], ["blocked"], domain=_DOMAIN)
    maps = helper.make_tensor_value_info("maps", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "block", [maps], [ValueInfoProto(name="blocked")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(_DOMAIN, 1)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"maps": np.zeros((1, 4, 1, 1), np.float32)})[0].size


def _blocked(maps: Tensor) -> Tensor:
    return maps.unflatten(1, (-1, _block())).movedim(2, -1).reshape(maps.shape)


def _plain(maps: Tensor) -> Tensor:
    return maps.reshape(len(maps), -1, *maps.shape[2:], _block()).movedim(-1, 2).reshape(maps.shape)


def _reorder_input(maps: Tensor, *, channels_last: int = 0) -> Tensor:
    maps = maps.movedim(-1, 1) if channels_last else maps
    return _blocked(padded(maps, [0, 0, 0], [-maps.shape[1] % _block(), 0, 0]))


def _reorder_output(maps: Tensor, *, channels: int, channels_last: int = 0) -> Tensor:
    maps = _plain(maps)[:, :channels]
    return maps.movedim(1, -1) if channels_last else maps


def _convolution(maps: Tensor, weight: Tensor, bias: Any = None, added: Any = None, **attributes: Any) -> Tensor:
    """Fewer channels than a block are never blocked, in the maps or in the weights."""
    outputs, inputs, *kernel = weight.shape
    in_block = _block() if inputs >= _block() else 1
    stored = weight.reshape(outputs // _block(), inputs // in_block, *kernel, in_block, _block())
    weight = stored.permute(0, 5, 1, 4, 2, 3).reshape(weight.shape)
    maps, added = _plain(maps) if maps.shape[1] >= _block() else maps, None if added is None else _plain(added)
    return _blocked(FUSED["com.microsoft.FusedConv"](maps, weight, bias, added, **attributes))


def _in_blocks(operator: Operator, maps: Tensor, **attributes: Any) -> Tensor:
    return _blocked(operator(_plain(maps), **attributes))


def _max_pool(maps: Tensor, *, context: Context, **sliding: Any) -> Tensor:
    return _in_blocks(LAYERS["MaxPool"], maps, context=context, **sliding)


def _upsample(
    maps: Tensor, *, scales: list[int], mode: str = "nearest", coordinate_transformation_mode: str = "asymmetric"
) -> Tensor:
    return _blocked(resized(_plain(maps), Method(mode, coordinate_transformation_mode, "floor"), scales=scales))


_OPERATORS: dict[str, Operator] = {
    **{name: partial(_in_blocks, LAYERS[name]) for name in ("AveragePool", "GlobalAveragePool", "GlobalMaxPool")},
    "Conv": _convolution,
    "MaxPool": _max_pool,
    "ReorderInput": _reorder_input,
    "ReorderOutput": _reorder_output,
    "Upsample": _upsample,
}
BLOCKED = {f"{_DOMAIN}.{name}": operator for name, operator in _OPERATORS.items()}
