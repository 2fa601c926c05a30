"""The fastest layout and precision in which a network of the user's still trains."""

import torch
from torch import Tensor, nn

from robust_cusp.models.logits import typical_spread
from robust_cusp.runtime.devices import has_native_bf16, mixed_precision, private_randomness, unless_it_fails

_TOLERANCE = 0.1
"""As a share of the logits' spread."""


def settle_arithmetic(network: nn.Module, images: Tensor) -> bool:
    """Leaves it channels-last if that works, and returns whether bf16 does."""

    def logits(bf16: bool) -> Tensor:
        with private_randomness(0, images.device), mixed_precision(images.device, bf16):
            found = network.eval()(batch := images.clone().requires_grad_()).ranking
        torch.autograd.grad(found.logsumexp(dim=1).sum(), batch)
        return found.detach()

    def works(bf16: bool, layout: torch.memory_format | None = None) -> bool:
        with unless_it_fails():
            if layout:
                network.to(memory_format=layout)  # type: ignore[call-overload]
            return bool((logits(bf16) - expected).nan_to_num().abs().max() <= _TOLERANCE * typical_spread(expected))
        return False

    expected = logits(bf16=False)
    if not _trips_onednn(network) and not works(False, torch.channels_last):
        network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return has_native_bf16(images.device) and works(True)


def _trips_onednn(network: nn.Module) -> bool:
    """See `PreActBlock`."""
    convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d) and layer.weight.is_cpu)
    return any(one.kernel_size == (1, 1) and max(one.stride) > 1 and one.in_channels < 16 for one in convolutions)
