"""What stored numbers mean as pixels. Files, arrays and Python objects all come through here."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from robust_cusp.errors import InputError

ROUNDING_DUST = 1e-5
DEEP_MODES = {"I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
GREY_MODES = {"1", "L", "LA", *DEEP_MODES}


@dataclass(frozen=True)
class PixelScale:
    white: int = 255
    eight_bit: bool = True
    """Whether the pixels are read as 8-bit levels. Only floats from 0 to 1 can keep more."""

    @classmethod
    def of(cls, parts: Iterable[np.ndarray], origin: str, bit_depth: int | None = None) -> "PixelScale":
        """From all the values of a set: one picture may be dark, but a whole set reaches near white."""
        low, high, whole, eight_bit, kinds = math.inf, -math.inf, True, True, set()
        for part in parts:
            kinds.add(part.dtype.kind)
            if part.dtype.kind not in "biuf":
                raise InputError(f"The images in {origin} are of type {part.dtype}. Save them as integers or floats.")
            if part.dtype.kind == "f":
                if not np.isfinite(part).all():
                    raise InputError(f"The images in {origin} contain NaN or infinite pixels. Remove those images.")
                precision, part = max(float(np.finfo(part.dtype).eps) / 2, 2e-7), part.astype(np.float32)
                whole = whole and bool((part == np.rint(part)).all())
                eight_bit = eight_bit and bool((np.abs(part - np.rint(part * 255) / 255) <= precision).all())
            low, high = min(low, float(part.min())), max(high, float(part.max()))
        if kinds <= set("bf") and low >= -ROUNDING_DUST and high <= 1 + ROUNDING_DUST:
            return cls(1, eight_bit)
        if whole and low >= 0 and high < 2**16:
            return cls(2 ** _bits(int(high), origin, bit_depth) - 1)
        cure = (
            "They look standardised: give the raw images, and pass the normalisation as --mean and --std."
            if (low < 0 or high < 16) and not whole
            else "Scale them as the model expects, so that they run from 0 to 1."
        )
        raise InputError(
            f"The pixels in {origin} run from {low:.4g} to {high:.4g}, but must be floats from 0 to 1, or whole "
            f"numbers of up to 16 bits. {cure}"
        )

    def levels(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values.astype(np.float32) * np.float32(255 / self.white))

    def unit(self, values: np.ndarray) -> np.ndarray:
        return self.levels(values) / np.float32(255) if self.eight_bit else values.astype(np.float32)


def _bits(high: int, origin: str, given: int | None) -> int:
    needed = high.bit_length()
    if given and needed > given:
        raise InputError(f"The pixels in {origin} reach {high:,}, more than --bit-depth {given} allows. Correct it.")
    if not given and high == 1:
        raise InputError(
            f"The images in {origin} are integers no larger than 1, so white could be 1 or 255. "
            "Say which with --bit-depth 1 or --bit-depth 8."
        )
    if not given and 8 < needed < 16:
        raise InputError(
            f"The pixels in {origin} reach {high:,}, so they may be {needed}-bit data, or dark 16-bit data. Say what "
            f"the model was trained on: --bit-depth {needed} makes {2**needed - 1:,} white, and --bit-depth 16 65,535."
        )
    return given or max(8, needed)


def as_seen(picture: Image.Image, grounds: Iterable[str] = ("white", "black")) -> Image.Image:
    """Upright and opaque, in grey or RGB. Deep pictures keep their values."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode in DEEP_MODES:
        return picture
    mode = "L" if picture.mode in GREY_MODES else "RGB"
    if picture.has_transparency_data:
        drawing = picture.convert("RGBA")
        # A viewer shows it on white, unless nothing could be seen there.
        for ground in grounds:
            picture = Image.alpha_composite(Image.new("RGBA", drawing.size, ground), drawing)
            if np.asarray(picture).min() < 255 or np.asarray(drawing)[..., 3].max() == 0:
                break
    return picture.convert(mode)
