"""Models from timm and torchvision, with the preprocessing that they were trained for."""

import math
import re
from dataclasses import replace

from torch import nn

from robust_cusp.data.preprocessing import PaddedPreprocessing, Preprocessing
from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.loading.weights import Weights
from robust_cusp.models.networks.own_backbones import AS_PUBLISHED

_AUXILIARY_HEAD = re.compile(r"(?<![^.])(aux[12]|AuxLogits)\.")
_OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)")


HubModel = tuple[LoadedModel, Weights | None]
"""With the user's weights, not yet loaded, under the names that this module has for them."""


def load_from_hub(hub: str, name: str, weights: Weights | None) -> HubModel:
    """With the user's `weights` nothing is downloaded, and the class count is read from them."""
    try:
        return _from_timm(name, weights) if hub == "timm" else _from_torchvision(name, weights)
    except ImportError as error:
        raise InputError(f"{hub}:{name} needs {hub}. Install it with: pip install {hub}") from error
    except Exception as error:  # unknown names, and each HTTP client's own errors
        raise InputError(
            f"{hub}:{name} could not be loaded ({first_line(error)}). Check the name; offline, give --weights FILE."
        ) from error


def _shape_of(weights: Weights, name: str) -> tuple[int, ...] | None:
    return next((value.shape for key, value in weights.entries.items() if f".{key}".endswith(f".{name}")), None)


def _class_count(module: nn.Module, weights: Weights) -> int:
    last = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    return (_shape_of(weights, f"{last}.weight") or (1000,))[0]


def _from_timm(name: str, weights: Weights | None) -> HubModel:
    import timm

    module = timm.create_model(name, pretrained=weights is None)
    config = timm.data.resolve_model_data_config(module)
    names: tuple[str, ...] = ()
    if weights is not None:
        module = timm.create_model(name, num_classes=_class_count(module, weights))
    elif subset := timm.data.infer_imagenet_subset(module):
        names = tuple(timm.data.ImageNetInfo(subset).label_descriptions())
    _, height, width = config["input_size"]
    scaled = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    mode, mean = config["crop_mode"], tuple(config["mean"])
    fit = "inside" if mode == "border" else "around" if mode != "squash" and height != width else None
    border = tuple(round(255 * value) if mode == "border" else 0 for value in mean)
    resize = scaled if fit or mode == "squash" else scaled[0]
    steps = PaddedPreprocessing(resize, (height, width), config["interpolation"], fit=fit, border=border)
    return LoadedModel(name, f"timm:{name}", module, mean, tuple(config["std"]), steps, names), weights


def _from_torchvision(name: str, weights: Weights | None) -> HubModel:
    from torchvision import models

    architecture, _, version = name.partition(".")
    versions = models.get_model_weights(architecture)
    published = versions[version.upper() or "DEFAULT"]
    names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    if weights is None:
        module, names = models.get_model(architecture, weights=published), tuple(published.meta["categories"])
    else:
        if settings := AS_PUBLISHED.get(architecture, {}):
            notes = ("It is built with transform_input, as torchvision builds it for its own weights.",)
        elif architecture.startswith("vit_"):
            tokens, patch = _shape_of(weights, "encoder.pos_embedding"), int(architecture.rpartition("_")[2])
            side = patch * math.isqrt(tokens[1] - 1) if tokens else published.meta["min_size"][0]
            published = next((one for one in (published, *versions) if one.meta["min_size"][0] == side), published)
            settings = {"image_size": published.meta["min_size"][0]}
        weights = _with_todays_keys(weights)
        classes = _class_count(models.get_model(architecture, **settings), weights)
        module = models.get_model(architecture, num_classes=classes, **settings)
    preset = published.transforms()
    steps = Preprocessing(preset.resize_size[0], (preset.crop_size[0],) * 2, preset.interpolation.value)
    mean, std = tuple(preset.mean), tuple(preset.std)
    return LoadedModel(name, f"torchvision:{name}", module, mean, std, steps, names, notes=notes), weights


def _with_todays_keys(weights: Weights) -> Weights:
    """Without the auxiliary heads, which serve training alone."""
    names = {key: _OLD_DENSENET_KEY.sub(r"\1\2", key) for key in weights.entries if not _AUXILIARY_HEAD.search(key)}
    entries, holders = ({new: table[old] for old, new in names.items()} for table in (weights.entries, weights.holders))
    return replace(weights, entries=entries, holders=holders)
