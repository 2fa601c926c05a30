"""What the operators share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

Operator = Callable[..., Any]
_WHOLE_TYPES = {"bool": torch.bool, "uint8": torch.uint8, "int8": torch.int8, "int16": torch.int16}


class Unsupported(Exception):
    """Its message completes the sentence "The copy in torch lacks ..."."""


@dataclass(frozen=True)
class Context:
    opset: int
    outputs: int
    input_types: tuple[int | None, ...]
    """ONNX's, where the graph declares them. torch lacks some, such as those of four bits."""
    rounds: bool
    """Quantisation rounds, as in the model itself. Otherwise it only saturates, and so passes a gradient on."""


def torch_type(name: str) -> torch.dtype:
    """For a NumPy type. All floats become float32, and the whole numbers that torch hardly supports become int64."""
    if name.startswith(("int", "uint", "bool")):
        return _WHOLE_TYPES.get(name, torch.int64)
    if name.startswith(("float", "bfloat")):
        return torch.float32
    raise Unsupported(f"the type {name}")


def type_name(onnx_type: int) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(onnx_type).name


def from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(str(torch_type(array.dtype.name)).removeprefix("torch.")))


def listed(values: Any, default: Any = None) -> Any:
    """Later opsets take as an input what earlier ones took as an attribute."""
    return default if values is None else values.flatten().tolist() if isinstance(values, Tensor) else list(values)


def chosen(attribute: str, value: Any, choices: dict[Any, Any]) -> Any:
    if value not in choices:
        raise Unsupported(f"the value {value!r} of the attribute {attribute}")
    return choices[value]
