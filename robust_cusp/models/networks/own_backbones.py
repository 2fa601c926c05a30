"""The user's network, from timm, torchvision or a factory, as a backbone under our heads."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from robust_cusp.errors import InputError, first_line, place_of
from robust_cusp.models.features import classifier_layer, inputs_of
from robust_cusp.models.loading.user_code import import_function
from robust_cusp.models.reading import tensors_in

_IMAGENET_CLASSES = 1000
AS_PUBLISHED: dict[str, dict[str, Any]] = {
    name: {"transform_input": True, "init_weights": False, "aux_logits": False}
    for name in ("googlenet", "inception_v3")
}
"""What torchvision's builders set when they are given their published weights."""


class OwnBackbone(nn.Module):
    """Gives what a classifier's last layer reads; or a feature extractor's output, with maps averaged."""

    def __init__(self, spec: str, pretrained: bool, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        self.body = _built(spec, pretrained).float().eval()
        self.classifier: str | None = None
        failures = []
        for channels in (1, 3) if shape[0] == 1 else shape[:1]:
            self.channels = channels
            try:
                self._cut_head(torch.zeros(2, *shape), classes)
                return
            except Exception as error:
                failures.append(error)
        raise InputError(
            f"On images of shape {shape}, {spec} raised {first_line(failures[-1])}{place_of(failures[-1])}. "
            "If it needs another size, give --resize."
        ) from failures[-1]

    def _cut_head(self, images: Tensor, classes: int) -> None:
        self.classifier = classifier_layer(self.body, lambda: self(images), (classes, _IMAGENET_CLASSES))
        if self.classifier is not None:
            self.body.get_submodule(self.classifier).requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        images = images.expand(-1, self.channels, -1, -1).contiguous()
        if self.classifier is not None:
            with inputs_of(self.body.get_submodule(self.classifier)) as seen:
                self.body(images)
            return seen[-1]
        features = next(iter(tensors_in(self.body(images)).values()))
        return features.flatten(2).mean(dim=2) if features.ndim == 4 else features.flatten(1)


def _built(spec: str, pretrained: bool) -> nn.Module:
    hub, _, name = spec.partition(":")
    try:
        module: Any
        if hub == "timm":
            import timm

            module = timm.create_model(name, pretrained=pretrained, num_classes=0)
        elif hub == "torchvision":
            module = _from_torchvision(name, pretrained)
        else:
            build = import_function(spec)[0]
            # A copy, since a factory may hand every method the same object.
            module = copy.deepcopy(build if isinstance(build, nn.Module) else build())
    except InputError:
        raise
    except Exception as error:  # unknown names, and each HTTP client's own errors
        raise InputError(f"The backbone {spec} could not be built ({first_line(error)}).") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{spec} returned a {type(module).__name__}. A backbone must be a torch.nn.Module.")
    return module


def _from_torchvision(name: str, pretrained: bool) -> nn.Module:
    """Built alike with and without the published weights, so that a saved model opens with no download."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    published = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
    module = models.get_model(architecture, **AS_PUBLISHED.get(architecture, {}))
    if pretrained:
        state = models.get_model(architecture, weights=published).state_dict()
        module.load_state_dict({key: state[key] for key in module.state_dict()})
    return module
