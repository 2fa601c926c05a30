"""Networks for the reference checkpoints, built from their layer lists. docs/attacks.md says where each comes from."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from robust_cusp.data.sources import load_dataset
from robust_cusp.models.networks.heads import Normalise


def wong_kolter() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, kernel_size=4, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 100), nn.ReLU(), nn.Linear(100, 10))


def trades() -> nn.Module:
    convolutions: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (inputs, outputs) in enumerate([(1, 32), (32, 32), (32, 64), (64, 64)], start=1):
        convolutions |= {f"conv{number}": nn.Conv2d(inputs, outputs, 3), f"relu{number}": nn.ReLU()}
        if number % 2 == 0:
            convolutions[f"pool{number}"] = nn.MaxPool2d(2)
    dense: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, inputs in enumerate([64 * 4 * 4, 200], start=1):
        dense |= {f"fc{number}": nn.Linear(inputs, 200), f"relu{number}": nn.ReLU()}
    dense["fc3"] = nn.Linear(200, 10)
    return nn.Sequential(OrderedDict(feature_extractor=nn.Sequential(convolutions), classifier=nn.Sequential(dense)))


class _Block(nn.Module):
    def __init__(self, inputs: int, widens: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, 16, 3, stride=1 + widens, padding=1)
        self.conv2 = nn.Conv2d(16, 16, 3, padding=1)
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, 16, 1, stride=2)) if widens else nn.Identity()

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return (self.shortcut(maps) + self.conv2(self.conv1(maps).relu())).relu()


class ResNet2b(nn.Module):
    """Takes standardised CIFAR-10 images: see MEAN and STD."""

    MEAN = (0.4914, 0.4822, 0.4465)
    STD = (0.2471, 0.2435, 0.2616)

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.layer1 = nn.Sequential(_Block(8, widens=True), _Block(16, widens=False))
        self.linear1, self.linear2 = nn.Linear(16 * 8 * 8, 100), nn.Linear(100, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.linear2(self.linear1(self.layer1(self.conv1(images).relu()).flatten(1)).relu())


def plain_cnn() -> nn.Module:
    network, widths = nn.Sequential(), [3, 16, 32, 48, 64]
    for inputs, outputs in pairwise(widths):
        network.append(nn.Conv2d(inputs, outputs, 3, stride=1 if outputs == 32 else 2, padding=1))
        network.extend([nn.BatchNorm2d(outputs), nn.ReLU()])
    return network.extend([nn.Flatten(), nn.Linear(64 * 4 * 4, 10)])


class _ZeroPadded(nn.Module):
    """He et al.'s shortcut A, which has no weights."""

    def __init__(self, added: int) -> None:
        super().__init__()
        self.added = added

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(maps[..., ::2, ::2], [0] * 4 + [self.added // 2] * 2)


class ResNet20(nn.Module):
    MEAN = (0.485, 0.456, 0.406)
    STD = (0.229, 0.224, 0.225)

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        firsts = [BasicBlock(16, 16), BasicBlock(16, 32, 2, _ZeroPadded(16)), BasicBlock(32, 64, 2, _ZeroPadded(32))]
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(first, BasicBlock(width, width), BasicBlock(width, width))
            for first, width in zip(firsts, (16, 32, 64), strict=True)
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu())))
        return self.linear(maps.mean(dim=(2, 3)))


BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "cifar10-vnncomp-resnet2b": ResNet2b,
    "cifar10-plain-cnn": plain_cnn,
    "cifar10-resnet20": ResNet20,
    "fashion-wongkolter": wong_kolter,
    "mnist-wongkolter": wong_kolter,
    "mnist-trades-smallcnn": trades,
}


def trained(name: str, folder: Path) -> nn.Module:
    """Frozen, and taking pixels from 0 to 1."""
    network = BUILDERS[name]()
    network.load_state_dict(torch.load(folder / f"{name}.pt"))
    if hasattr(network, "MEAN"):
        network = nn.Sequential(Normalise(torch.tensor(network.MEAN), torch.tensor(network.STD)), network)
    return network.eval().requires_grad_(False)


def first_images(data: str, count: int, part: str = "test") -> tuple[torch.Tensor, torch.Tensor]:
    split = getattr(load_dataset(data), part)[:count]
    return torch.from_numpy(split.images()), torch.from_numpy(split.labels)
