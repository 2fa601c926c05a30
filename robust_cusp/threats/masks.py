"""Which pixels an attacker may change."""

from dataclasses import dataclass

import numpy as np

from robust_cusp.errors import InputError

_MOST_GREY, _FEW_LEVELS = 0.2, 8


@dataclass(frozen=True)
class Mask:
    source: str
    height: int
    width: int
    bits: str
    """In hexadecimal, so that a run's record holds the mask itself."""

    @classmethod
    def of(cls, picture: np.ndarray, source: str) -> "Mask":
        """From (channels, height, width). The light pixels may change."""
        light = picture.astype(float).max(axis=0)
        if cause := _fault(light, is_plain=picture.min() == picture.max()):
            raise InputError(f"The mask {source} {cause}. Make the pixels that may change white, and the rest black.")
        return cls(source, light.shape[0], light.shape[1], np.packbits(light >= light.max() / 2).tobytes().hex())

    @property
    def pixels(self) -> np.ndarray:
        flat = np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8), count=self.height * self.width)
        return flat.reshape(self.height, self.width).astype(bool)

    def __str__(self) -> str:
        return f"the {self.pixels.sum():,} white pixels of {self.height * self.width:,} in {self.source}"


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
