"""An ONNX graph as a float module. It only guides attacks, and the self-checks hold it to what onnxruntime says."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from robust_cusp.models.loading.exported import in_allowed_batches
from robust_cusp.models.loading.onnx_operators import OPERATORS


def _as_tensor(proto: onnx.TensorProto) -> Tensor:
    array = onnx.numpy_helper.to_array(proto)
    is_kept = array.dtype.kind in "biu" and array.dtype.name in dir(torch)  # torch lacks the 4-bit types
    return torch.from_numpy(array.astype(array.dtype if is_kept else np.float32))


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return (
        value.decode()
        if isinstance(value, bytes)
        else _as_tensor(value)
        if isinstance(value, onnx.TensorProto)
        else value
    )


class OnnxGraph(nn.Module):
    def __init__(self, model: onnx.ModelProto, source: str, outputs: list[str], fixed_batch: int | None) -> None:
        """Raises NotImplementedError if every output needs an operator that it does not know."""
        super().__init__()
        self.source, self.fixed_batch = source, fixed_batch
        self.takes_any_batch: bool | None = None if fixed_batch else True
        opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        constants: dict[str, Any] = {"": None} | {one.name: _as_tensor(one) for one in model.graph.initializer}
        self.nodes: list[tuple[Callable[..., Any], list[str], list[str], str]] = []
        unknown: dict[str, str] = {}
        for node in model.graph.node:
            blamed = next((unknown[name] for name in node.input if name in unknown), None)
            if blamed or node.op_type not in OPERATORS:
                unknown |= dict.fromkeys(filter(None, node.output), blamed or node.op_type)
                continue
            attributes = {one.name: _attribute(one) for one in node.attribute}
            operator = partial(OPERATORS[node.op_type], **attributes, opset=opset, outputs=len(node.output))
            if all(name in constants for name in node.input):
                constants |= _named(node.output, operator(*(constants[name] for name in node.input)))
            else:
                self.nodes.append((operator, list(node.input), list(node.output), node.op_type))
        self.is_named, self.outputs = len(outputs) > 1, [name for name in outputs if name not in unknown]
        if not self.outputs:
            raise NotImplementedError(f"its operator {unknown[outputs[0]]}")
        self.last_use = {name: number for number, node in enumerate(self.nodes) for name in node[1]}
        self.constants = [name for name in self.last_use if name and name in constants]
        for number, name in enumerate(self.constants):
            self.register_buffer(f"constant{number}", constants[name])

    def forward(self, images: Tensor) -> Any:
        if self.takes_any_batch is None and len(images) > 1:
            self.takes_any_batch = False
            with suppress(RuntimeError, IndexError, ValueError), torch.no_grad():
                trial = images[torch.arange((self.fixed_batch or 1) + 1) % len(images)]
                self.takes_any_batch = _same(self._run(trial), self.forward(trial))
        if self.takes_any_batch:
            return self._run(images)
        return in_allowed_batches(self._run, images, self.fixed_batch or 1, self.fixed_batch or 1)

    def _run(self, images: Tensor) -> Any:
        values = {"": None, self.source: images} | dict(zip(self.constants, self._buffers.values(), strict=True))
        for number, (operator, inputs, outputs, kind) in enumerate(self.nodes):
            given = [values[name] for name in inputs]
            if kind == "Reshape" and self.fixed_batch not in (None, len(images)):
                given[1] = _for_batch(given[1], len(images) / self.fixed_batch)  # type: ignore[arg-type, operator]
            values |= _named(outputs, operator(*given))
            for name in {name for name in inputs if name and self.last_use[name] == number} - set(self.outputs):
                del values[name]
        return {name: values[name] for name in self.outputs} if self.is_named else values[self.outputs[0]]


def _named(names: Any, results: Any) -> dict[str, Tensor]:
    made = results if isinstance(results, tuple | list) else [results]
    return {name: result for name, result in zip(names, made, strict=False) if name}


def _for_batch(shape: Tensor, factor: float) -> Tensor:
    """Exporting wrote the batch size into the first side, if anywhere."""
    first, *others = shape.tolist()
    return torch.tensor([math.ceil(first * factor - 1e-6) if first > 0 else first, *others])


def _same(first: Any, second: Any) -> bool:
    pairs = zip(tree_leaves(first), tree_leaves(second), strict=True)
    return all(one.shape == other.shape and torch.allclose(one, other, rtol=1e-3, atol=1e-4) for one, other in pairs)
