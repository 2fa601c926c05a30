"""Holding the copy in torch to onnxruntime, on the user's own images."""

from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from robust_cusp.errors import first_line
from robust_cusp.models.loading.onnx import nodes
from robust_cusp.models.loading.onnx.graph import Scope, named
from robust_cusp.models.loading.onnx.operators.common import Unsupported, from_array
from robust_cusp.models.loading.onnx.operators.quantised import QUANTISED
from robust_cusp.models.loading.onnx.session import Session, fits_in_a_message, inference_session
from robust_cusp.models.loading.onnx.torch_copy import TorchCopy
from robust_cusp.models.reading import tensors_in

# Errors in the outputs, as shares of how far the logits spread.
_EQUAL, _MOST_IN_FLOAT32, _MOST_IF_ROUNDED = 1e-4, 1e-2, 0.5
# Errors in one node's output, as shares of its size.
_IN_FLOAT32, _IN_FLOAT16, _IN_ROUNDED_PRODUCTS = 1e-3, 1e-2, 1.0
_ROUNDED_PRODUCTS = [
    "ConvInteger",
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
]
"""On some CPUs, their sums saturate at 16 bits, so only a result that is unrelated counts as different."""
_LEVELS = 0.75
"""By so much a quantised value may differ on average, since kernels round each in their own way."""
_STEPS = ("ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "Sign")
"""After these, the least difference in rounding can grow to any size."""


def is_quantised(model: onnx.ModelProto) -> bool:
    """Even if only its weights are, onnxruntime may round the values that meet them."""
    return any(nodes.kind_of(node) in QUANTISED for node in nodes.of_model(model))


@torch.no_grad()
def difference(session: Session, copy: TorchCopy, images: Tensor, output: str) -> str | None:
    """How the copy departs from onnxruntime, as a clause; None if it does not.

    Equal logits settle it. Otherwise each node is given onnxruntime's own inputs, so that no rounding adds up.
    """
    wanted, failure = tensors_in(session(images))[output], None
    try:
        error = _error_in_logits(tensors_in(copy(images))[output], wanted)
    except Exception as raised:  # an operator may fail in any way
        error, failure = np.inf, f"its copy in torch fails ({first_line(raised)})"
    is_chaotic, has_halves = _has_steps(session) or not wanted.is_floating_point(), _has_halves(session.model)
    if error < _EQUAL and not (is_chaotic or has_halves) and wanted.min() < 0:  # probabilities would hide much
        return None
    values = _every_value(session, images)
    if values is not None and (culprit := _first_that_differs(session.model, copy.graph.outputs, values)):
        return culprit
    if failure or (is_chaotic and values is not None):
        return failure
    allowed = _MOST_IF_ROUNDED if is_chaotic or has_halves else _MOST_IN_FLOAT32
    return "its copy in torch gives other outputs than onnxruntime" if error > allowed else None


def _has_steps(session: Session) -> bool:
    in_graph = any(node.op_type in _STEPS for node in nodes.of_model(session.model))
    return in_graph or session.form.in_bytes or is_quantised(session.model)


def _has_halves(model: onnx.ModelProto) -> bool:
    return any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)


def _error_in_logits(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        raise ValueError(f"it gives the shape {tuple(found.shape)} for {tuple(wanted.shape)}")
    found, wanted = (one.double().nan_to_num(0, 0, 0) for one in (found, wanted))
    # Most values of a sure model's probabilities or votes are 0, so those go by their largest.
    spread = wanted.max() if wanted.min() >= 0 else (wanted - wanted.median()).abs().quantile(0.75)
    return float((found - wanted).abs().max() / (spread + _IN_FLOAT32 * wanted.abs().median() + 1e-12))


def _every_value(session: Session, images: Tensor) -> dict[str, Any] | None:
    """What onnxruntime makes of the first images in each node. None if it cannot hand all of that over."""
    model, form = session.model, session.form
    if not fits_in_a_message(model):
        return None
    declared = {output.name for output in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name]
    more = onnx.ModelProto(graph=onnx.GraphProto(output=[{"name": name} for name in names if name not in declared]))
    batch = form(images)[torch.arange(form.fixed_batch or 2) % len(images)]
    feed = {form.name: form.feed(batch)}
    try:  # two messages, one after the other, are read as one
        results = inference_session(model.SerializeToString() + more.SerializeToString(), False).run(names, feed)
    except Exception:  # as for types that NumPy lacks
        return None
    return feed | dict(zip(names, results, strict=True))


def _first_that_differs(model: onnx.ModelProto, outputs: list[str], values: dict[str, Any]) -> str | None:
    scope, weights = Scope.of(model, rounds=True), {tensor.name: tensor for tensor in model.graph.initializer}

    def value(name: str) -> Any:
        if name not in values:
            return nodes.as_tensor(weights[name]) if name else None
        return list(map(from_array, values[name])) if isinstance(values[name], list) else from_array(values[name])

    needed = nodes.in_order(model.graph.node, outputs)
    used = {*outputs, *(name for node in needed for name in nodes.inputs_of(node))}
    for node in needed:
        try:
            inputs = [value(name) for name in nodes.inputs_of(node)]
            made = named(node.output, scope.operator(node)(*inputs))
        except Unsupported as lack:
            return f"its copy in torch lacks {lack}, in the node {nodes.described(node)}"
        except Exception as error:
            return f"its copy in torch fails in the node {nodes.described(node)} ({first_line(error)})"
        for name, found in made.items():
            if name in used and isinstance(found, Tensor) and not _agree(node, found.numpy(), values[name], inputs):
                return f"its copy in torch differs from onnxruntime, first in the node {nodes.described(node)}"
    return None


def _agree(node: onnx.NodeProto, found: np.ndarray, wanted: np.ndarray, inputs: list[Any]) -> bool:
    if found.shape != wanted.shape:
        return False
    share = _IN_FLOAT16 if wanted.dtype == np.float16 else _IN_FLOAT32
    is_in_levels = wanted.dtype.kind in "iu" and nodes.kind_of(node) in (*QUANTISED, "Resize")
    with np.errstate(over="ignore"):
        is_finite = np.isfinite(found.astype(wanted.dtype) if wanted.dtype.kind == "f" else found)
    if not np.array_equal(is_finite, np.isfinite(wanted)):
        return False
    found, wanted = found[is_finite].astype(float), wanted[is_finite].astype(float)
    if not found.size:
        return True
    allowed = _LEVELS if is_in_levels else share * (_size(wanted) + _IN_FLOAT32 * _size_of_first(inputs))
    if node.op_type in _ROUNDED_PRODUCTS:
        allowed += _IN_ROUNDED_PRODUCTS * wanted.std()
    return _size(found - wanted) <= allowed


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _size_of_first(inputs: list[Any]) -> float:
    """Where the inputs all but cancel, the error in the result goes by their size."""
    first = inputs[0] if inputs else None
    return (
        float(first.double().nan_to_num(0, 0, 0).abs().median()) if isinstance(first, Tensor) and first.numel() else 0
    )
