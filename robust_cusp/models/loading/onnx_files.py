"""ONNX files. onnxruntime judges them as they are, and a copy of the graph in torch gives the gradients."""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.exported import in_allowed_batches
from robust_cusp.models.loading.loaded import LoadedModel

_COLOURS = (1, 3, 4)


class InputForm(nn.Module):
    """From our images to the layout and range of a graph's input."""

    def __init__(self, sides: list[int | None], dtype: np.dtype) -> None:
        super().__init__()
        self.sides, self.in_bytes, self.black = sides, dtype in (np.uint8, np.int8), -128 * (dtype == np.int8)
        self.channels_last = len(sides) == 4 and sides[3] in _COLOURS and sides[1] not in _COLOURS

    def forward(self, images: Tensor) -> Tensor:
        images = images * 255 + self.black if self.in_bytes else images
        if self.channels_last:
            return images.movedim(1, -1)
        return images.flatten(1) if len(self.sides) == 2 else images.squeeze(1) if len(self.sides) == 3 else images


class Session:
    def __init__(self, path: Path, form: InputForm, dtype: np.dtype, batch: tuple[int, float]) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Its idle threads would spin while torch's work.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self.form, self.dtype, self.batch = form, dtype, batch
        self.outputs = [output.name for output in self.session.get_outputs() if output.type.startswith("tensor")]

    def __call__(self, images: Tensor) -> object:
        return in_allowed_batches(self._run, self.form(images.detach().cpu()), *self.batch)

    def _run(self, batch: Tensor) -> object:
        batch = batch.round().clamp(self.form.black, self.form.black + 255) if self.form.in_bytes else batch
        feed = {self.session.get_inputs()[0].name: np.ascontiguousarray(batch.numpy(), self.dtype)}
        results = list(map(torch.from_numpy, self.session.run(self.outputs, feed)))
        rows = {name: one for name, one in zip(self.outputs, results, strict=True) if one.ndim}
        return rows if len(results) > 1 else results[0]


def load_onnx(path: Path) -> LoadedModel:
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise InputError(f"{path} needs the onnx extra. Install it with: pip install onnx onnxruntime") from error
    from robust_cusp.models.loading.onnx_graph import OnnxGraph

    try:
        model = onnx.load(path)
        weights = {tensor.name for tensor in model.graph.initializer}
        if len(inputs := [value for value in model.graph.input if value.name not in weights]) != 1:
            raise ValueError(f"it has {len(inputs)} inputs, and must take the images alone")
        kind = inputs[0].type.tensor_type
        sides = [side.dim_value if side.dim_value > 0 else None for side in kind.shape.dim] or [None] * 4
        dtype, operators = (
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type),
            {node.op_type for node in model.graph.node},
        )
        # Dynamic quantisation scales a whole batch by its largest value.
        most = 1 if any(name.startswith("DynamicQuantize") for name in operators) else math.inf
        form = InputForm(sides, dtype)
        session = Session(path, form, dtype, (sides[0] or 1, sides[0] or most))
    except Exception as error:  # the two libraries have many kinds
        raise InputError(
            f"{path} cannot be loaded as ONNX ({first_line(error)}). If it has a .data file, keep that beside it."
        ) from error
    checksum = hashlib.sha256()
    for part in (*model.graph.node, *model.graph.initializer):
        checksum.update(part.SerializeToString())
    notes = ["Its input is read as having the channels last."] * form.channels_last
    notes += ["Its input is bytes, so pixels are rounded to 255 levels."] * form.in_bytes
    try:
        graph = nn.Sequential(form, OnnxGraph(model, inputs[0].name, session.outputs, sides[0]))
        is_quantised = any("Quantize" in name for name in operators)
        twin = ("quantised" if is_quantised else "rounding" if form.in_bytes else "converted", graph)
    except NotImplementedError as error:
        twin = None
        notes.append(f"It is attacked as a black box, since {error} has no counterpart in torch here.")
    found = {"access": "weights" if twin else "scores", "checksum": checksum.hexdigest(), "twin": twin}
    return LoadedModel(path.stem, str(path), session, notes=tuple(notes), **found)  # type: ignore[arg-type]
