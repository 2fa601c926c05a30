"""The file as onnxruntime runs it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from robust_cusp.models.loading.exported import in_allowed_batches
from robust_cusp.models.loading.onnx.input_form import InputForm
from robust_cusp.models.loading.onnx.nodes import of_model

TEXT = "tensor(string)"


def inference_session(model: bytes | Path, optimised: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Its idle threads would spin while torch's work.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def fits_in_a_message(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer) < 0.9 * onnx.checker.MAXIMUM_PROTOBUF


class Session:
    def __init__(self, model: onnx.ModelProto, path: Path, form: InputForm) -> None:
        self.model, self.form = model, form
        self.session = inference_session(model.SerializeToString() if fits_in_a_message(model) else path)
        kinds = {output.name: output.type for output in self.session.get_outputs()}
        self.outputs = [name for name, kind in kinds.items() if kind.startswith("tensor") and kind != TEXT]
        """Those that hold numbers."""
        self.text_outputs = [name for name, kind in kinds.items() if kind == TEXT]
        # Dynamic quantisation scales a whole batch by its largest value.
        singly = any(node.op_type.startswith("DynamicQuantize") for node in of_model(model))
        self.batch = form.fixed_batch or 1, form.fixed_batch or (1 if singly else math.inf)

    def __call__(self, images: Tensor) -> Any:
        return in_allowed_batches(self._run, self.form(images.detach().cpu()), *self.batch)

    def _run(self, batch: Tensor) -> Any:
        results = self.session.run(self.outputs, {self.form.name: self.form.feed(batch)})
        rows = {name: self.form.rows(torch.from_numpy(one)) for name, one in zip(self.outputs, results, strict=True)}
        return {name: one for name, one in rows.items() if one.ndim} if len(rows) > 1 else rows[self.outputs[0]]

    def class_names(self, images: np.ndarray) -> list[str]:
        """For a graph that gives nothing but the name of a class."""
        batches = (one.expand(self.batch[0], *one.shape) for one in self.form(torch.from_numpy(images)))
        feeds = ({self.form.name: self.form.feed(batch)} for batch in batches)
        return [self.session.run(self.text_outputs, feed)[0].flat[0] for feed in feeds]
