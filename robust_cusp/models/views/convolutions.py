"""The same convolutions in less time, for the shapes that torch's CPU kernels are slow on."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_PIXEL_CHANNELS = 4
# Measured: with fewer channels or larger maps, the transforms cost what the products save.
_WINOGRAD_CHANNELS, _WINOGRAD_PIXELS = 512, 16
_DENSE_PIXELS = 4

# F(2, 3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
_FROM_INPUTS = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]
_FROM_WEIGHTS = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
_TO_OUTPUTS = [[1, 1, 1, 0], [0, 1, -1, -1]]


def use_winograd(module: nn.Module) -> None:
    """It acts only on bf16 maps on the CPU. The parameters and their names stay as they are."""
    if torch.cpu.get_capabilities().get("amx_bf16"):  # products are so cheap there that saving them may not pay
        return
    for layer in _plain_convolutions(module):
        shape = (layer.kernel_size, layer.stride, layer.padding)
        if shape == ((3, 3), (1, 1), (1, 1)) and min(layer.in_channels, layer.out_channels) >= _WINOGRAD_CHANNELS:
            replace_layer(module, layer, _rebuilt(layer, WinogradConv))


def speed_up_convolutions(module: nn.Module, image: Tensor, dtype: torch.dtype) -> None:
    """For a frozen module that takes images of this shape. Its weights are cast here, and not by autocast in every
    pass."""
    sizes: dict[nn.Conv2d, set[torch.Size]] = {layer: set() for layer in _plain_convolutions(module)}
    with ExitStack() as hooks, torch.no_grad():
        for layer, seen in sizes.items():
            hook = layer.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.add(inputs[0].shape[2:]))
            hooks.enter_context(hook)
        module(image.clone())
    for layer, seen in sizes.items():
        if layer.in_channels <= _PIXEL_CHANNELS and layer.stride[0] == layer.stride[1]:
            replace_layer(module, layer, _rebuilt(layer, partial(PixelConv, dtype=dtype)))
        elif len(seen) == 1 and (size := seen.pop()).numel() <= _DENSE_PIXELS < math.prod(layer.kernel_size):
            replace_layer(module, layer, DenseConv(layer, size))
    for other in module.modules():
        if isinstance(other, nn.Conv2d | DenseConv) and not isinstance(other, PixelConv):
            other.to(dtype)
    use_winograd(module)


def replace_layer(module: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Under every name that it has."""
    for name in [name for name, layer in module.named_modules(remove_duplicate=False) if layer is old]:
        module.set_submodule(name, new)


def _rebuilt(layer: nn.Conv2d, kind: Callable[..., nn.Conv2d]) -> nn.Conv2d:
    """With the very same parameters."""
    new = kind(layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding, device="meta")
    new.weight, new.bias = layer.weight, layer.bias
    return new.train(layer.training)


def _plain_convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [
        layer
        for layer in module.modules()
        if type(layer) is nn.Conv2d
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not (isinstance(layer.padding, str) or layer._forward_hooks or layer._forward_pre_hooks)
    ]


class WinogradConv(nn.Conv2d):
    """16 products for each 2x2 tile of outputs instead of 36, on maps small enough to transform with one matrix."""

    def forward(self, maps: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        if height * width > _WINOGRAD_PIXELS or maps.dtype != torch.bfloat16 or not maps.is_cpu:
            return super().forward(maps)
        to_tiles, from_tiles = _tile_transforms(height, width)
        tiles = (to_tiles @ maps.permute(2, 3, 0, 1).reshape(height * width, -1)).view(16, -1, channels)
        products = tiles @ (self._transformed() if self.weight.requires_grad else self._frozen)
        outputs = (from_tiles @ products.view(len(to_tiles), -1)).view(height, width, count, -1)
        if self.bias is not None:
            outputs = outputs + self.bias.to(outputs.dtype)
        return outputs.permute(2, 3, 0, 1).clone(memory_format=torch.channels_last)

    def _transformed(self) -> Tensor:
        one_way = torch.tensor(_FROM_WEIGHTS)
        taps = self.weight.bfloat16().permute(2, 3, 0, 1).reshape(9, -1)
        return (torch.kron(one_way, one_way).bfloat16() @ taps).view(16, self.out_channels, -1).mT

    @cached_property
    def _frozen(self) -> Tensor:
        return self._transformed()


@cache
def _tile_transforms(height: int, width: int) -> tuple[Tensor, Tensor]:
    """From a map's pixels to its 16 factors for each tile, with the zero padding built in, and back."""

    def along(length: int) -> tuple[Tensor, Tensor]:
        tiles = math.ceil(length / 2)
        windows = torch.eye(2 * tiles + 2)[:, 1 : length + 1].unfold(0, 4, 2)
        return windows @ torch.tensor(_FROM_INPUTS).float().T, windows[..., 1:3] @ torch.tensor(_TO_OUTPUTS).float()

    # The result is cached, so it must not depend on the mode of the first caller.
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        inward, outward = (
            torch.einsum("sya,txb->abstyx", rows, columns).reshape(-1, height * width).bfloat16()
            for rows, columns in zip(along(height), along(width), strict=True)
        )
        return inward, outward.T.contiguous()


class DenseConv(nn.Module):
    """On a map smaller than the kernel, most products are with the padding. One matrix for the whole map has none."""

    def __init__(self, layer: nn.Conv2d, size: torch.Size) -> None:
        super().__init__()
        taps = math.prod(layer.kernel_size)
        each_pixel = torch.eye(size.numel(), device=layer.weight.device).view(-1, 1, *size)
        each_tap = torch.eye(taps, device=layer.weight.device).view(taps, 1, *layer.kernel_size)
        links = functional.conv2d(each_pixel, each_tap, None, layer.stride, layer.padding)
        self.size = links.shape[2:]
        matrix = torch.einsum("ptq,oit->qopi", links.flatten(2), layer.weight.flatten(2)).flatten(2).flatten(0, 1)
        # As a 1x1 convolution, since some CPUs run that at twice the rate of a matrix product.
        self.weight = nn.Parameter(matrix[..., None, None].contiguous(), requires_grad=False)
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.repeat(self.size.numel()), False)

    def forward(self, maps: Tensor) -> Tensor:
        rows = maps.permute(0, 2, 3, 1).reshape(1, len(maps), 1, -1).permute(0, 3, 1, 2)
        outputs = functional.conv2d(rows, self.weight, self.bias).permute(0, 2, 3, 1)
        return outputs.reshape(len(maps), *self.size, -1).permute(0, 3, 1, 2).clone(memory_format=torch.channels_last)


class PixelConv(nn.Conv2d):
    """A frozen first layer. It reads float32, since bf16 pixels are coarser than a small step, and gives `dtype`."""

    def __init__(self, *shape: Any, dtype: torch.dtype, **options: Any) -> None:
        super().__init__(*shape, **options)
        self.dtype = dtype

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            if images.is_cpu:
                return _GradientByConvolution.apply(images.float(), self)
            return super().forward(images.float()).to(self.dtype)

    @cached_property
    def reversed_weight(self) -> Tensor:
        """One flipped kernel for each channel and each position within a stride."""
        stride, (height, width) = self.stride[0], self.kernel_size
        whole = functional.pad(self.weight, (0, -width % stride, 0, -height % stride))
        kernels = functional.pixel_unshuffle(whole, stride).flip(2, 3).transpose(0, 1)
        return kernels.to(self.dtype, memory_format=torch.channels_last)


class _GradientByConvolution(torch.autograd.Function):
    """The CPU's backward kernel fills its vectors with input channels, of which an image has too few."""

    @staticmethod
    def forward(context: Any, images: Tensor, layer: PixelConv) -> Tensor:
        context.layer, context.size = layer, images.shape[2:]
        return functional.conv2d(images, layer.weight, layer.bias, layer.stride, layer.padding).to(layer.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        layer, (height, width) = context.layer, context.size
        kernels, (top, left) = layer.reversed_weight, layer.padding
        phases = functional.conv2d(gradients[0], kernels, padding=[size - 1 for size in kernels.shape[2:]])
        padded = functional.pixel_shuffle(phases, layer.stride[0]).float()
        margins = (-left, left + width - padded.shape[3], -top, top + height - padded.shape[2])
        return functional.pad(padded, margins), None
