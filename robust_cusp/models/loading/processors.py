"""A Hugging Face image processor, split where epsilon applies.

The processor itself resizes, crops and pads every picture. Its normalisation is then undone, and done again inside the
model. That must lead back to 8-bit pixels, or the model would not get what the processor gives it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_cusp.data.limits import MAX_FILE_PIXELS, check_attacked_size
from robust_cusp.data.preprocessing import ProcessorSteps
from robust_cusp.errors import InputError, first_line
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.loading.patches import GRID, cut_into_patches, image_from_patches

_ROUNDING = 0.01
"""In 8-bit levels: far more than float32 loses, and far less than any other step would change."""
_WIDE, _TALL = (48, 32), (32, 48)
"""Widths and heights of the plain pictures with which a processor is measured."""
_WRAP_IT = "Wrap the model in a FILE.py:FUNCTION that takes pixels, and give --resize, --crop, --mean and --std."

Process = Callable[[Image.Image], Tensor]
"""From a picture to the processor's values for it, as (C, H, W)."""


def fed_by(processor: Any, plain: LoadedModel) -> LoadedModel:
    settings, title = processor.to_dict(), f"The {type(processor).__name__} of {plain.source}"
    timm_settings = settings.get("data_config", {})
    check_attacked_size(side := _stated_side(settings), side)
    process = partial(_processed, processor, title)
    channels = timm_settings["input_size"][0] if timm_settings else getattr(plain.module.config, "num_channels", 3)
    mode = "L" if channels == 1 else "RGB"
    normalisation = _Normalisation.measured(process, mode, title)
    wide, tall = (tuple(process(Image.new(mode, size)).shape[1:]) for size in (_WIDE, _TALL))
    size = (wide[0], wide[1]) if wide == tall else None
    keeps_size = (wide, tall) == (_WIDE[::-1], _TALL[::-1])

    def fit(picture: Image.Image) -> Image.Image:
        if keeps_size:
            check_attacked_size(picture.height, picture.width)
        elif max(picture.size) / min(picture.size) * max(side, *wide) ** 2 > MAX_FILE_PIXELS:
            raise InputError(
                f"Resizing a {picture.height}x{picture.width} image could pass the limit of {MAX_FILE_PIXELS:,} "
                "pixels. Remove it, or give --resize as HEIGHTxWIDTH."
            )
        return normalisation.undone(process(picture), title)

    if GRID in processor.model_input_names:
        plain.module.register_forward_pre_hook(partial(cut_into_patches, processor.patch_size))
    steps = ProcessorSteps(
        resize=size,
        crop=size,
        interpolation=timm_settings.get("interpolation") or _interpolation(settings.get("resample")),
        channels=Image.getmodebands(mode),
        name=type(processor).__name__,
        fit=fit,
    )
    mean, std = tuple(normalisation.mean.tolist()), tuple(normalisation.std.tolist())
    return replace(plain, mean=mean, std=std, bgr=normalisation.bgr, preprocessing=steps)


def _processed(processor: Any, title: str, picture: Image.Image) -> Tensor:
    try:
        inputs = processor(picture, return_tensors="pt")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{title} fails on a {picture.height}x{picture.width} picture ({first_line(error)}). {_WRAP_IT}"
        ) from error
    if GRID in inputs:
        return image_from_patches(inputs, processor.patch_size)
    if list(inputs) != ["pixel_values"] or inputs["pixel_values"].ndim != 4:
        raise InputError(f"{title} turns a picture into {' and '.join(inputs)}, which is not one image. {_WRAP_IT}")
    return inputs["pixel_values"][0]


@dataclass(frozen=True)
class _Normalisation:
    """As the model applies it: red and blue swapped if `bgr`, and then (pixels - mean) / std."""

    mean: Tensor
    std: Tensor
    bgr: bool

    @classmethod
    def measured(cls, process: Process, mode: str, title: str) -> "_Normalisation":
        """Each family reads its settings in its own way, so they are taken from what it does to plain colours."""
        plain = (process(Image.new(mode, _WIDE, colour)).flatten(1).double() for colour in ("black", "white", "red"))
        black, white, red = plain
        inside = (white - black).abs().sum(dim=0).argmax()  # padding is the same for every colour
        black, white, red = black[:, inside], white[:, inside], red[:, inside]
        if not (white > black).all():
            raise InputError(f"{title} does not make white larger than black, as a mean and a std would. {_WRAP_IT}")
        std = 1 / (white - black)
        redness = (red - black) * std
        return cls(0 - black * std, std, bgr=mode == "RGB" and bool(redness[-1] > redness[0]))

    def undone(self, values: Tensor, title: str) -> Image.Image:
        levels = 255 * (values * self.std.float().view(-1, 1, 1) + self.mean.float().view(-1, 1, 1))
        whole = levels.round().clamp(0, 255)
        if not (error := float((levels - whole).abs().max())) <= _ROUNDING:
            raise InputError(
                f"{title} gives values that are up to {error:.2g} levels from any 8-bit picture, as when it pads after "
                "normalising, so they cannot be attacked as pixels. Give --resize and --crop to replace its steps."
            )
        pixels = (whole.flip(0) if self.bgr else whole).to(torch.uint8).permute(1, 2, 0).squeeze(2)
        return Image.fromarray(np.ascontiguousarray(pixels.numpy()))


def _stated_side(settings: dict[str, Any]) -> int:
    """The largest side that the settings ask for. A longest edge only ever makes a picture smaller."""
    sizes = (dict(settings.get(name) or {}) for name in ("size", "crop_size", "pad_size"))
    sides = [side for size in sizes for name, side in size.items() if side and name != "longest_edge"]
    return max([*sides, *settings.get("data_config", {}).get("input_size", ())], default=1)


def _interpolation(resample: Any) -> str:
    """For --resize, which replaces the processor's own steps."""
    return Image.Resampling(resample).name.lower() if isinstance(resample, int) else "bilinear"
