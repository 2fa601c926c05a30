"""Feature extractors: PreActResNet18 for CUSP, and the LeNet and VGGs of the Dirichlet slides."""

import torch
from torch import Tensor, nn


class PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm2: nn.Module = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        # oneDNN corrupts memory when it trains a strided 1x1 convolution on fewer than 16 channels-last channels
        # (its issue 6035). Subsampling first computes the same thing.
        self.subsample = stride if inputs < 16 else 1
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride // self.subsample, bias=False) if stride > 1 else None

    def forward(self, inputs: Tensor) -> Tensor:
        activated = self.norm1(inputs).relu_()
        residual = self.conv2(self.norm2(self.conv1(activated)).relu_())
        if self.shortcut is None:
            return residual.add_(inputs)
        if self.subsample > 1:
            activated = activated[:, :, :: self.subsample, :: self.subsample]
        return residual.add_(self.shortcut(activated))


class PreActResNet18(nn.Module):
    """He et al., "Identity Mappings in Deep Residual Networks", with the final batch norm and ReLU."""

    def __init__(self, channels: int, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        blocks, inputs = [], width
        for stage in range(4):
            outputs = width * 2**stage
            blocks += [PreActBlock(inputs, outputs, stride=2 if stage else 1), PreActBlock(outputs, outputs, stride=1)]
            inputs = outputs
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.BatchNorm2d(inputs)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.norm(self.blocks(self.stem(images))).relu_()
        # Pooled with the channels last, so that the gradient comes back in that layout.
        return maps.permute(0, 2, 3, 1).mean(dim=(1, 2), dtype=torch.float32)


def lenet(channels: int) -> nn.Module:
    """20{5}-50{5}-500."""
    return nn.Sequential(
        *(nn.Conv2d(channels, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.LazyLinear(500), nn.ReLU()),
    )


def vgg(channels: int, stages: tuple[int, ...], dense: tuple[int, ...]) -> nn.Module:
    """Two 3x3 convolutions and a pooling for each stage. The slides give the widths but not the depth of a stage."""
    layers: list[nn.Module] = []
    for width in stages:
        for inputs in (channels, width):
            layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
        channels = width
    layers.append(nn.Flatten())
    for width in dense:
        layers += [nn.LazyLinear(width), nn.ReLU()]
    return nn.Sequential(*layers)


def build_backbone(name: str, channels: int, width: int) -> nn.Module:
    if name == "lenet":
        return lenet(channels)
    if name == "vgg":
        return vgg(channels, (64, 128, 256), (256,))
    if name == "vgg-large":
        return vgg(channels, (128, 256, 512, 512), (1024, 1024))
    return PreActResNet18(channels, width)
