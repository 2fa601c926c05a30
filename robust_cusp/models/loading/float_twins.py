"""Gradients for a model whose activations torchao rounds."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.runtime.devices import unless_it_fails

_ACTIVATION_SETTINGS = ("act_quant_kwargs", "activation_quantization")


def with_float_twin(loaded: LoadedModel) -> LoadedModel:
    """torchao keeps the layers, and puts the rounding into their weights. So the same layers with those weights as
    plain floats are the twin. A model that cannot be copied is left to the repairs that any module gets."""
    rounding: list[Any] = [weight for weight in loaded.module.parameters() if _rounds_activations(weight)]
    if rounding:
        with unless_it_fails():
            floats = {id(weight): nn.Parameter(weight.dequantize().detach()) for weight in rounding}
            return replace(loaded, twin=("quantised", copy.deepcopy(loaded.module, floats)))
    return loaded


def _rounds_activations(weight: nn.Parameter) -> bool:
    return any(getattr(weight, name, None) is not None for name in _ACTIVATION_SETTINGS)
