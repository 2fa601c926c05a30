"""Faster stand-ins for a model. Only the search for attacks uses them; the judge never does."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from robust_cusp.hardware import has_native_bf16
from robust_cusp.models.backbones import PreActResNet18
from robust_cusp.models.network import Network

StandIn = Callable[[Tensor], Any]


def stand_ins(module: nn.Module, device: torch.device) -> Iterator[tuple[str, StandIn]]:
    """Candidates by name, fastest first. Each may fail or mislead on a given model, so the caller probes it."""
    for bf16 in (True, False) if has_native_bf16(device) else (False,):
        yield "bf16" if bf16 else "float32", _stand_in(module, device, bf16)


def _stand_in(module: nn.Module, device: torch.device, bf16: bool) -> StandIn:
    fast = copy.deepcopy(module)
    if isinstance(fast, Network) and isinstance(fast.backbone, PreActResNet18):
        return _fast_network(fast, fast.backbone, bf16)
    return _ChannelsLast(fast, bf16)


def _fast_network(network: Network, backbone: PreActResNet18, bf16: bool) -> StandIn:
    blocks: Any = backbone.blocks
    for block in blocks:
        block.conv1, block.norm2 = fuse_conv_bn_eval(block.conv1, block.norm2), nn.Identity()
    backbone.blocks.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if bf16:
        # The stem stays float32: bf16 pixels are coarser than a small step.
        for layer in backbone.blocks.modules():
            if isinstance(layer, nn.Conv2d):
                layer.bfloat16()
        backbone.stem.register_forward_hook(
            lambda _, inputs, maps: maps.to(torch.bfloat16, memory_format=torch.channels_last)
        )
    return network


class _ChannelsLast(nn.Module):
    def __init__(self, module: nn.Module, bf16: bool) -> None:
        super().__init__()
        self.module, self.bf16 = module.to(memory_format=torch.channels_last), bf16  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            return self.module(images.contiguous(memory_format=torch.channels_last))
