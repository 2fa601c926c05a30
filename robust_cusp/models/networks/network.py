"""The network that all three methods share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_cusp.errors import InputError
from robust_cusp.models.networks.backbones import build_backbone
from robust_cusp.models.networks.heads import ConfidenceNetwork, CuspHead, LinearHead, Normalise, dirichlet_output
from robust_cusp.models.networks.own_backbones import OwnBackbone
from robust_cusp.models.networks.recipe import BACKBONES
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.models.output import Output


@dataclass(frozen=True)
class Architecture:
    method: str
    backbone: str
    width: int
    image_shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    pattern_shape: tuple[int, int, int] | None
    """None leaves the surrogate layer out, as in the Dirichlet slides' networks."""


class Network(nn.Module):
    """Takes pixels in [0, 1]. The methods differ in how the head is read, not in its weights, so they can be paired."""

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        super().__init__()
        self.architecture = architecture
        self.record: TrainingRecord | None = None
        channels, classes = architecture.image_shape[0], len(architecture.class_names)
        self.normalise = Normalise(torch.zeros(channels), torch.ones(channels))
        self.backbone = (
            build_backbone(architecture.backbone, channels, architecture.width)
            if architecture.backbone in BACKBONES
            else OwnBackbone(architecture.backbone, pretrained, architecture.image_shape, classes)
        )
        try:
            with torch.no_grad():
                features = self.backbone.eval()(torch.zeros(1, *architecture.image_shape)).shape[1]
        except RuntimeError as error:
            raise InputError(
                f"Images of shape {architecture.image_shape} are too small for {architecture.backbone}. "
                "Use --resize, or another --backbone."
            ) from error
        self.head: nn.Module = (
            CuspHead(features, torch.zeros(classes, *architecture.pattern_shape))
            if architecture.pattern_shape
            else LinearHead(features, classes)
        )
        self.confidence = ConfidenceNetwork(features, classes) if architecture.method == "dirichlet" else None
        self.eval()

    def forward(self, images: Tensor) -> Output:
        features = self.backbone(self.normalise(images))
        # The head is cheap, and bf16 logits would tie.
        with torch.autocast(images.device.type, enabled=False):
            output: Output = self.head(features.float())
            if self.architecture.method != "cusp":
                output = replace(output, surrogate=None, patterns=None)
            if self.confidence is None:
                return output
            output = dirichlet_output(output)
            return (
                output if self.training else replace(output, confidence=self.confidence(output.features, output.logits))
            )


def is_built_in(module: nn.Module) -> bool:
    """Only for these is it known that any layout and precision suits them."""
    return isinstance(module, Network) and module.architecture.backbone in BACKBONES
