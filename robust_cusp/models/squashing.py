"""Recovering what went into a final softmax or sigmoid, which is lost once their result rounds to 0 or 1."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def operation_name(function: Any) -> str:
    """The same for a function, a method and the operator in an exported program."""
    return getattr(function, "__name__", "").split(".")[0]


class SquashRecorder(TorchFunctionMode):
    before: Tensor | None = None
    after: Tensor | None = None
    repeated = False
    """An earlier one had the same shape, as in an ensemble."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if args and operation_name(function) in ("softmax", "_softmax", "sigmoid", "special_expit"):
            self.repeated = self.after is not None and self.after.shape == result.shape
            self.before, self.after = args[0], result
        return result

    def input_of(self, values: Tensor) -> Tensor | None:
        """What the last softmax or sigmoid was given, if these values are its result."""
        if self.before is None or self.after is None or not torch.equal(self.after.flatten(), values.flatten()):
            return None
        return self.before.reshape(values.shape)

    def logarithm(self, probabilities: Tensor) -> Tensor:
        """Logits for these probabilities."""
        if (logits := self.input_of(probabilities)) is not None:
            return logits
        if probabilities.shape[1:] == (2,) and (logit := self.input_of(probabilities[:, 1])) is not None:
            return torch.stack([torch.zeros_like(logit), logit], dim=1)  # from 1 - p and p
        tiny = torch.finfo(torch.float32).tiny
        is_binary = probabilities.ndim == 1 or probabilities.shape[1:] == (1,)
        return (probabilities + tiny).log() - ((1 - probabilities + tiny).log() if is_binary else 0)
