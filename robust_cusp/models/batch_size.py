"""A batch size from the model's shape alone. Timing it instead would make runs differ in their rounding."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_cusp.errors import InputError
from robust_cusp.runtime.devices import is_out_of_memory

# Activations in one batch: few enough for a CPU's caches, and enough to fill a GPU.
_ACTIVATIONS = {"cpu": 24_000_000, "mps": 200_000_000, "cuda": 1_500_000_000}
_ACTIVATIONS_PER_WEIGHT = 4
_ASSUMED_PER_PIXEL = 100


@dataclass
class BatchSize:
    size: int | None = None
    """None until the first images are seen."""

    def halve(self, error: RuntimeError, images: int, draws: int = 1) -> None:
        """After a batch ran out of memory. Any other error is raised again."""
        if not is_out_of_memory(error):
            raise error
        if images == 1:
            raise InputError(
                "One image does not fit in the device's memory. Use another --device, or a smaller --resize."
            ) from error
        self.size = images * draws // 2


def default_batch_size(module: nn.Module, forward: Callable[[Tensor], object], images: Tensor) -> int:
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
            forward(images[:1])
    finally:
        for hook in hooks:
            hook.remove()
    # An exported program has no layers to watch.
    activations = sum(sizes) if len(sizes) > 1 else _ASSUMED_PER_PIXEL * images[0].numel()
    weights = sum(weight.numel() for weight in module.parameters())
    wanted = max(_ACTIVATIONS.get(images.device.type, _ACTIVATIONS["cpu"]), _ACTIVATIONS_PER_WEIGHT * weights)
    return min(4096, max(2, wanted // max(activations, images[0].numel())))
