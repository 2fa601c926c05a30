"""A user's score."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from robust_cusp.errors import InputError, first_line
from robust_cusp.models.output import Output, Score
from robust_cusp.runtime.devices import is_device_fault


def own_score(name: str, score: Score, sample: Output) -> Score:
    """As a float32 tensor on the model's device."""

    def call(output: Output) -> Tensor:
        values = torch.as_tensor(
            _values(score, replace(output, raw=tree_map_only(Tensor, _full_precision, output.raw)))
        )
        return values.float().to(output.logits.device).reshape(len(output.logits))

    try:
        with torch.no_grad():
            finite = bool(call(sample).isfinite().all())
    except Exception as error:
        raise InputError(
            f"The score {name} failed ({first_line(error)}). It must take an Output and return one number an image."
        ) from error
    if not finite:
        raise InputError(f"The score {name} returns NaN or infinity on clean images. It must return finite numbers.")
    return call


def _values(score: Score, output: Output) -> Any:
    """One that has its weights on the CPU, or needs float64, is given the output there. One that leaves torch, for
    NumPy say, is given it without its gradient as well."""
    for device in dict.fromkeys([output.logits.device, torch.device("cpu")]):
        try:
            return score(output := output if device == output.logits.device else output.to(device))
        except (RuntimeError, TypeError) as error:
            if is_device_fault(error):
                raise
    return score(output.map_all(Tensor.detach))


def _full_precision(values: Tensor) -> Tensor:
    return values.float() if values.dtype == torch.bfloat16 else values
