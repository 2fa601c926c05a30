"""A batch size from the model's shape alone. Timing it instead would make runs differ in their rounding."""

import torch
from torch import Tensor, nn

# Activations in one batch: few enough for a CPU's caches, and enough to fill a GPU.
_ACTIVATIONS = {"cpu": 24_000_000, "mps": 200_000_000, "cuda": 1_500_000_000}
_ACTIVATIONS_PER_WEIGHT = 4
_ASSUMED_PER_PIXEL = 100


def default_batch_size(module: nn.Module, images: Tensor) -> int:
    sizes: list[int] = []
    layers = [
        layer
        for layer in module.modules()
        if not any(layer.children()) and not isinstance(layer, torch.jit.ScriptModule)
    ]
    hooks = [
        layer.register_forward_hook(
            lambda _, inputs, made: sizes.append(made.numel() if isinstance(made, Tensor) else 0)
        )
        for layer in layers
    ]
    try:
        with torch.no_grad():
            module(images[:1].clone())
    finally:
        for hook in hooks:
            hook.remove()
    # An exported program has no layers to watch.
    activations = sum(sizes) if len(sizes) > 1 else _ASSUMED_PER_PIXEL * images[0].numel()
    weights = sum(weight.numel() for weight in module.parameters())
    wanted = max(_ACTIVATIONS.get(images.device.type, _ACTIVATIONS["cpu"]), _ACTIVATIONS_PER_WEIGHT * weights)
    return min(4096, max(2, wanted // max(activations, images[0].numel())))
