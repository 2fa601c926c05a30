"""A change to a model's backward pass that leaves its forward pass as it is."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robust_cusp.models.squashing import operation_name


class SoftRelus(TorchFunctionMode):
    """A ReLU that is just off passes on some gradient. Certified and adversarially trained networks keep many units
    slightly below zero, where the true gradient cannot see what switching them on would do."""

    def __init__(self, softness: float) -> None:
        super().__init__()
        self.softness = softness

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operation_name(function)
        if name in ("relu", "relu_") and args and args[0].requires_grad and args[0].ndim > 1:
            # Another branch of the model may count on an in-place change.
            return _SoftGate.apply(args[0], self.softness, name == "relu_" or kwargs.get("inplace", False))
        return function(*args, **kwargs)


class _SoftGate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, softness: float, in_place: bool) -> Tensor:
        gate = inputs.abs()
        scale = 1 / (softness * gate.mean(dim=tuple(range(1, inputs.ndim)), keepdim=True) + 1e-20)
        context.save_for_backward(torch.mul(inputs, scale, out=gate).sigmoid_())
        if in_place:
            context.mark_dirty(inputs)
        return inputs.relu_() if in_place else inputs.relu()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * context.saved_tensors[0], None, None
