"""Everything that decides a trained model, apart from its data."""

from dataclasses import dataclass
from typing import Any

from robust_cusp.threats.registry import DEFAULT_THREAT

METHODS = ("baseline", "cusp", "dirichlet")
BACKBONES = ("preact-resnet18", "lenet", "vgg", "vgg-large")
HUBS = ("timm:", "torchvision:")
HARDENING_LOSSES = {"pgd": 0.0, "trades": 6.0}
"""Each with the weight of TRADES' term. The first is the default."""


@dataclass(frozen=True)
class Recipe:
    method: str = "baseline"
    backbone: str = "preact-resnet18"
    pretrained: bool = False
    width: int = 64
    epochs: int = 30
    seed: int = 0
    batch_size: int = 128
    learning_rate: float = 0.003
    weight_decay: float = 0.05
    shift: int = 1
    flip: bool = False
    patterns: str = "digits"
    pattern_size: tuple[int, int] | None = None
    surrogate: bool = True
    """Without the surrogate layer there is no CUSP; the Dirichlet slides' networks have none."""
    dirichlet_anchor: float = 0.3
    """The weight that cross-entropy keeps beside the Dirichlet loss, whose own gradient vanishes on bad errors."""
    adversarial_eps: float = 0.0
    norm: str = DEFAULT_THREAT
    dissolve: bool = False
    """Teach the output to lose its shape on attacked images, instead of to stay right on them."""


_CIFAR: dict[str, Any] = {"epochs": 18, "shift": 2, "flip": True, "weight_decay": 0.2}
SUITED: dict[str | None, dict[str, Any]] = {
    None: {"width": 16, "epochs": 2},
    "mnist": {"epochs": 3},
    "fashion-mnist": {"epochs": 8},
    "svhn": {"epochs": 10, "shift": 2},
    **dict.fromkeys(["cifar10", "cifar100", "cifar100-coarse"], _CIFAR),
}
"""What each named data set, and the embedded sample, changes in the defaults."""
HARDENING_EPOCHS = 5
OWN_BACKBONE_RATE, PRETRAINED_RATE = 0.001, 0.0003
