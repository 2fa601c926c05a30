"""A mask as the user gives it: a picture, a `.npy` file, or an array."""

from pathlib import Path
from typing import Any

import numpy as np

from robust_cusp.data.in_memory import as_array
from robust_cusp.data.limits import MAX_ATTACKED_PIXELS, check_attacked_size
from robust_cusp.data.pictures import opened
from robust_cusp.data.pixels import as_seen
from robust_cusp.errors import InputError, first_line

_MOST_GREY, _FEW_LEVELS = 0.2, 8


def read_mask(given: Any) -> np.ndarray:
    """True at the light pixels, which may change: (height, width)."""
    values = _values(given)
    light = values.astype(float).max(axis=0)
    if cause := _fault(light, is_plain=values.min() == values.max()):
        named = f"The mask {given}" if isinstance(given, str) else "The mask"
        raise InputError(f"{named} {cause}. Make the pixels that may change white, and the rest black.")
    return light >= light.max() / 2


def _values(given: Any) -> np.ndarray:
    """As (channels, height, width)."""
    if not isinstance(given, str):
        array = as_array(given)
    elif not (path := Path(given).expanduser()).is_file():
        raise InputError(f"The mask {given} does not exist. Check the path.")
    elif path.suffix.lower() != ".npy":
        return _picture(path)
    else:
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, EOFError) as error:
            raise InputError(f"The mask {given} cannot be read ({first_line(error)}). Save it again.") from error
    while array.ndim > 2 and 1 in (array.shape[0], array.shape[-1]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not 0 < array.size <= MAX_ATTACKED_PIXELS:
        raise InputError(f"The mask has shape {array.shape}. Give one number for each pixel: (height, width).")
    return np.array(array)[None]


def _picture(path: Path) -> np.ndarray:
    with opened(path) as picture:
        check_attacked_size(picture.height, picture.width)
        return np.atleast_3d(np.asarray(as_seen(picture, grounds=["black"]))).transpose(2, 0, 1)


def _fault(light: np.ndarray, is_plain: bool) -> str | None:
    if not np.isfinite(light).all() or light.min() < 0:
        return "has values that are negative or not finite"
    if not light.any():
        return "lets nothing change"
    light = light / light.max()
    if (np.abs(light - 0.5) < 0.3).sum() > _MOST_GREY * (light > 0.2).sum():
        return "has many greys"
    # Soft edges and JPEG's ringing leave many levels on both sides.
    levels = np.unique(light)
    if (dark := (levels < 0.5).sum()) > 1 and (len(levels) == dark + 1 or len(levels) <= _FEW_LEVELS):
        return "has several dark levels, like a map of labels"
    return None if dark or is_plain else "is light everywhere"
