"""The graph as a model in torch: our images in, at any batch size, and the file's scores out."""

import math
import re
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robust_cusp.models.loading.exported import in_allowed_batches
from robust_cusp.models.loading.onnx.graph import Graph, Scope, Step
from robust_cusp.models.loading.onnx.session import Session

_LAYER = re.compile("Conv|Gemm|MatMul")
_ROUNDING = 1e-3


class TorchCopy(nn.Module):
    def __init__(self, session: Session, output: str) -> None:
        """Of one output, so that an operator which only the others need is no obstacle."""
        super().__init__()
        self.form, self.is_named = session.form, len(session.outputs) > 1
        self.graph = Graph(session.model.graph, Scope.of(session.model), [self.form.name], [output])
        self.takes_any_batch: bool | None = None if self.form.fixed_batch else True
        """None until it has been tried."""

    def forward(self, images: Tensor) -> Any:
        batch, fixed = self.form(images), self.form.fixed_batch or 1
        if self.takes_any_batch is None and len(batch) > 1 and self.form.has_batch_axis:
            self.takes_any_batch = False
            with suppress(RuntimeError, IndexError, ValueError), torch.no_grad():
                self.takes_any_batch = self._keeps_images_apart(batch[torch.arange(2 * fixed) % len(batch)], fixed)
        return self._run(batch) if self.takes_any_batch else in_allowed_batches(self._run, batch, fixed, fixed)

    def _keeps_images_apart(self, batch: Tensor, fixed: int) -> bool:
        """Whether a larger batch gives what the exported size does. The last layer's input is compared too, since
        labels and sure probabilities would hide a difference."""
        last_layer = next((step for step in reversed(self.graph.steps) if _LAYER.search(step.kind)), None)

        def readings(images: Tensor) -> list[Tensor]:
            features: list[Tensor] = []

            def adjust(step: Step, inputs: list[Any]) -> list[Any]:
                if step is last_layer:
                    features.append(inputs[0])
                return _for_batch(fixed, len(images), step, inputs)

            return [*self.graph(images, adjust=adjust), *features]

        apart = map(torch.cat, zip(*map(readings, batch.split(fixed)), strict=True))
        return all(map(_same, readings(batch), apart))

    def _run(self, batch: Tensor) -> Any:
        fixed = self.form.fixed_batch
        adjust = partial(_for_batch, fixed, len(batch)) if fixed and fixed != len(batch) else None
        (result,) = self.graph(batch if self.form.has_batch_axis else batch[0], adjust=adjust)
        return {self.graph.outputs[0]: self.form.rows(result)} if self.is_named else self.form.rows(result)


def _for_batch(exported: int, wanted: int, step: Step, inputs: list[Any]) -> list[Any]:
    """Exporting writes the batch size into the first side of shapes, and of constants such as a class token."""
    if wanted == exported:
        return inputs
    if step.kind == "Reshape":
        first, *others = inputs[1].tolist()
        return [inputs[0], torch.tensor([math.ceil(first * wanted / exported) if first > 0 else first, *others])]
    if step.kind.endswith("Concat") and {len(part) for part in inputs if part.ndim > 1} == {exported, wanted}:
        return [
            part[:1].expand(wanted, *part.shape[1:]) if part.ndim > 1 and len(part) == exported else part
            for part in inputs
        ]
    return inputs


def _same(first: Tensor, second: Tensor) -> bool:
    tolerance = _ROUNDING * float(second.abs().float().mean())
    return first.shape == second.shape and torch.allclose(first, second, rtol=_ROUNDING, atol=tolerance)
