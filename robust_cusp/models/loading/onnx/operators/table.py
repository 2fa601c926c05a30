"""Every operator that is written out here, by its name. That of another domain than ONNX's begins with the domain."""

from robust_cusp.models.loading.onnx.operators.arithmetic import ARITHMETIC
from robust_cusp.models.loading.onnx.operators.blocked import BLOCKED
from robust_cusp.models.loading.onnx.operators.common import Operator
from robust_cusp.models.loading.onnx.operators.fused import FUSED
from robust_cusp.models.loading.onnx.operators.layers import LAYERS
from robust_cusp.models.loading.onnx.operators.quantised import QUANTISED
from robust_cusp.models.loading.onnx.operators.resizing import RESIZING
from robust_cusp.models.loading.onnx.operators.shapes import SHAPES

OPERATORS: dict[str, Operator] = ARITHMETIC | SHAPES | LAYERS | RESIZING | QUANTISED | FUSED | BLOCKED
