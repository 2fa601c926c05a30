"""Faster copies of a model. Only the search for attacks uses them; the judge never does."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils._pytree import tree_leaves

from robust_cusp.models.logits import rounding_scale
from robust_cusp.models.model import Forward
from robust_cusp.models.networks.network import Network
from robust_cusp.models.output import Output
from robust_cusp.models.views.convolutions import replace_layer, speed_up_convolutions
from robust_cusp.runtime.devices import has_native_bf16


def fast_copies(module: nn.Module, images: Tensor) -> Iterator[tuple[str, Callable[[], Forward]]]:
    """Ways to build one, by name, fastest first. Each may fail or mislead on a given model, so the caller probes it."""
    for bf16 in (True, False) if has_native_bf16(images.device) else (False,):
        yield "bf16" if bf16 else "float32", partial(_fast_copy, module, images[:1], bf16)


def _fast_copy(module: nn.Module, image: Tensor, bf16: bool) -> Forward:
    fast = copy.deepcopy(module)
    fold_batch_norms(fast, image)
    fast.to(memory_format=torch.channels_last)
    speed_up_convolutions(fast, image, torch.bfloat16 if bf16 else torch.float32)
    if bf16 and (dense := [layer for layer in fast.modules() if type(layer) is nn.Linear]):
        replace_layer(fast, dense[-1], _InFloat32(dense[-1]))
        # Ours switch autocast off for their heads.
        for layer in () if isinstance(fast, Network) else dense[:-1]:
            layer.bfloat16()
    return _ChannelsLast(fast, bf16)


@torch.no_grad()
def fold_batch_norms(module: nn.Module, image: Tensor) -> None:
    """Fold each batch norm into the convolution that feeds it, wherever that leaves the output as it was."""

    def logits() -> Tensor:
        raw = module(image.clone())
        return (
            raw.logits
            if isinstance(raw, Output)
            else next(leaf for leaf in tree_leaves(raw) if isinstance(leaf, Tensor))
        )

    made: list[tuple[str, Tensor]] = []
    taken: list[tuple[str, Tensor]] = []
    hooks = []
    for name, layer in module.named_modules():
        if type(layer) is nn.Conv2d:
            hooks.append(layer.register_forward_hook(lambda _, inputs, maps, name=name: made.append((name, maps))))
        elif type(layer) is nn.BatchNorm2d and layer.track_running_stats:
            hooks.append(layer.register_forward_pre_hook(lambda _, inputs, name=name: taken.append((name, inputs[0]))))
    expected = logits()
    tolerance = 1e-4 * rounding_scale(expected.reshape(1, -1)).view_as(expected)
    for hook in hooks:
        hook.remove()

    for conv_name, norm_name in {conv: norm for conv, maps in made for norm, inputs in taken if inputs is maps}.items():
        conv: Any = module.get_submodule(conv_name)
        norm: Any = module.get_submodule(norm_name)
        if isinstance(norm, nn.Identity):  # one batch norm that serves two convolutions
            continue
        module.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
        module.set_submodule(norm_name, nn.Identity())
        # A skip connection may have used the convolution's output too.
        if ((logits() - expected).abs() > tolerance).any():
            module.set_submodule(conv_name, conv)
            module.set_submodule(norm_name, norm)


class _InFloat32(nn.Module):
    """For the last layer: in bf16, logits that are large beside their differences would tie."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.layer(features.float())


class _ChannelsLast(nn.Module):
    def __init__(self, module: nn.Module, bf16: bool) -> None:
        super().__init__()
        self.module, self.bf16 = module, bf16

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            return self.module(images.contiguous(memory_format=torch.channels_last))
