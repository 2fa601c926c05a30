"""Which pixels an attacker may change."""

from dataclasses import dataclass

import numpy as np

from robust_cusp.errors import InputError

_MOST_GREY = 0.2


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
        if not np.isfinite(light).all() or light.min() < 0 or not light.any():
            raise InputError(f"The mask {source} lets nothing change. Make the pixels that may change white, on black.")
        light /= light.max()
        if (np.abs(light - 0.5) < 0.3).sum() > _MOST_GREY * (light > 0.2).sum():
            raise InputError(
                f"The mask {source} has many greys. Make the pixels that may change white, the rest black."
            )
        return cls(source, light.shape[0], light.shape[1], np.packbits(light >= 0.5).tobytes().hex())

    @property
    def pixels(self) -> np.ndarray:
        flat = np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8), count=self.height * self.width)
        return flat.reshape(self.height, self.width).astype(bool)

    def __str__(self) -> str:
        return f"the {self.pixels.sum():,} white pixels of {self.height * self.width:,} in {self.source}"
