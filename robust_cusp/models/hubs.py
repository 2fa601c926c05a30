"""Models from timm and torchvision, with the preprocessing that they were trained for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.errors import InputError, first_line


@dataclass(frozen=True)
class HubModel:
    module: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]
    preprocessing: Preprocessing
    class_names: tuple[str, ...]


def load_from_hub(hub: str, name: str, weights: Mapping[str, Tensor] | None) -> HubModel:
    """With the user's `weights` nothing is downloaded, and the class count is read from them."""
    try:
        return _from_timm(name, weights) if hub == "timm" else _from_torchvision(name, weights)
    except ImportError as error:
        raise InputError(f"{hub}:{name} needs {hub}. Install it with: pip install {hub}") from error
    except Exception as error:  # unknown names, and each HTTP client's own errors
        raise InputError(
            f"{hub}:{name} could not be loaded ({first_line(error)}). Check the name; offline, give --weights FILE."
        ) from error


def _class_count(module: nn.Module, weights: Mapping[str, Tensor]) -> int:
    last = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    return next((len(value) for key, value in weights.items() if f".{key}".endswith(f".{last}.weight")), 1000)


def _from_timm(name: str, weights: Mapping[str, Tensor] | None) -> HubModel:
    import timm

    module = timm.create_model(name, pretrained=weights is None)
    config = timm.data.resolve_model_data_config(module)
    names: tuple[str, ...] = ()
    if weights is not None:
        module = timm.create_model(name, num_classes=_class_count(module, weights))
    elif subset := timm.data.infer_imagenet_subset(module):
        names = tuple(label.split(",")[0] for label in timm.data.ImageNetInfo(subset).label_descriptions())
    _, height, width = config["input_size"]
    scaled = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    resize = scaled if config["crop_mode"] == "squash" or height != width else scaled[0]
    steps = Preprocessing(resize, (height, width), config["interpolation"])
    return HubModel(module, tuple(config["mean"]), tuple(config["std"]), steps, names)


def _from_torchvision(name: str, weights: Mapping[str, Tensor] | None) -> HubModel:
    from torchvision import models

    architecture, _, version = name.partition(".")
    published = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
    if weights is None:
        module, names = models.get_model(architecture, weights=published), tuple(published.meta["categories"])
    else:
        classes = _class_count(models.get_model(architecture), weights)
        module, names = models.get_model(architecture, num_classes=classes), ()
    preset = published.transforms()
    steps = Preprocessing(preset.resize_size[0], (preset.crop_size[0],) * 2, preset.interpolation.value)
    return HubModel(module, tuple(preset.mean), tuple(preset.std), steps, names)
