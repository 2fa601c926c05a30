"""Changes to a model's backward pass that leave its forward pass as it is."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robust_cusp.models.squashing import operation_name

_ROUNDING = {"round", "floor", "ceil", "trunc"}


class Rewrites(TorchFunctionMode):
    """With `through_rounding`, rounding passes gradients on (Athalye et al., "Obfuscated Gradients").

    With `softness`, a ReLU that is just off passes on some gradient. Certified and adversarially trained networks
    keep many units slightly below zero, where the true gradient cannot see what switching them on would do.
    """

    def __init__(self, through_rounding: bool, softness: float) -> None:
        super().__init__()
        self.through_rounding, self.softness = through_rounding, softness

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Tensor) and args[0].requires_grad:
            name, inputs, result = operation_name(function), args[0], None
            if self.through_rounding and name.rstrip("_") in _ROUNDING:
                result = function(inputs.detach().clone(), *args[1:], **kwargs) + (inputs - inputs.detach())
            elif self.softness and name.rstrip("_") == "relu" and inputs.ndim > 1:
                result = _SoftGate.apply(inputs, self.softness)
            if result is not None:
                # Another branch of the model may count on an in-place change.
                return inputs.copy_(result) if name.endswith("_") or kwargs.get("inplace") else result
        return function(*args, **kwargs)


class _SoftGate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, softness: float) -> Tensor:
        spread = inputs.abs().mean(dim=tuple(range(1, inputs.ndim)), keepdim=True)
        context.save_for_backward((inputs / (softness * spread + 1e-20)).sigmoid_())
        return inputs.relu()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] * context.saved_tensors[0], None
