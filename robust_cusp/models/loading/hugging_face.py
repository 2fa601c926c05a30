"""Hugging Face image classifiers, with their own preprocessing and labels. Code that comes with one is never run."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_cusp.data.preprocessing import Preprocessing, from_picture
from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.loaded import LoadedModel

_USUAL_CROP = 224 / 256
_MOST_ERROR = 0.02


def load_hugging_face(name: str, source: str) -> LoadedModel:
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{source} needs the hf extra. Install it with: pip install transformers") from error
    try:
        module, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
        processor: Any = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # unknown names, and each HTTP client's own errors
        raise InputError(
            f"{source} could not be loaded ({first_line(error)}). It must be an image classifier of a kind that "
            "transformers has built in, with its preprocessor_config.json. Code from a model's repository is never run."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source} has no weights for {missing[0]}, so it is no trained classifier. Give a fine-tuned one."
        )
    labels = module.config.id2label
    names = tuple(labels[label].split(",")[0] for label in range(len(labels)) if labels[label] != f"LABEL_{label}")
    plain = LoadedModel(name.rstrip("/").rpartition("/")[2], source, module, class_names=names)
    return _fed_as_by(processor, plain)


def _fed_as_by(processor: Any, plain: LoadedModel) -> LoadedModel:
    """Each family reads its settings in its own way, so our steps are measured against the processor itself."""

    def processed(picture: Image.Image) -> Tensor:
        return processor(picture, return_tensors="pt")["pixel_values"][0].float()

    black, white = (processed(Image.new("RGB", (8, 8), colour))[:, 0, 0] for colour in ("black", "white"))
    mean, std = -black / (white - black), 1 / (white - black)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((400, 300))
    wanted = processed(picture) * std.view(-1, 1, 1) + mean.view(-1, 1, 1)

    def error(steps: Preprocessing, bgr: bool) -> float:
        ours = torch.from_numpy(from_picture(steps.apply(picture)))
        return float(((ours.flip(0) if bgr else ours) - wanted).abs().mean()) if ours.shape == wanted.shape else 1.0

    steps, bgr = min(product(_readings(processor.to_dict(), wanted), (False, True)), key=lambda pair: error(*pair))
    if error(steps, bgr) > _MOST_ERROR:
        raise InputError(
            f"{plain.source} has a kind of preprocessing that is not known here ({type(processor).__name__}). Wrap it "
            "in a FILE.py:FUNCTION, and give --resize, --crop, --mean and --std."
        )
    return replace(plain, mean=tuple(mean.tolist()), std=tuple(std.tolist()), preprocessing=steps, bgr=bgr)


def _readings(settings: dict[str, Any], result: Tensor) -> Iterator[Preprocessing]:
    size, crop = dict(settings.get("size") or {}), (result.shape[1], result.shape[2])
    interpolation = Image.Resampling(settings.get("resample", 2)).name.lower()
    sizes: list[int | tuple[int, int]] = [crop]
    for share in (1, settings.get("crop_pct") or _USUAL_CROP):
        if side := size.get("shortest_edge"):
            sizes.append(int(side / share))
        elif size.get("height"):
            sizes.append((int(size["height"] / share), int(size["width"] / share)))
    for resize in sizes:
        if min(resize if isinstance(resize, tuple) else (resize,)) >= min(crop):
            yield Preprocessing(resize, None if resize == crop else crop, interpolation)
