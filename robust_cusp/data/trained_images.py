"""Recognising the images that a model was hardened on, on which it looks far more robust than it is."""

import base64
from dataclasses import dataclass

import numpy as np
from scipy import stats

from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.split import Split

_THUMBNAIL = Preprocessing((32, 32), channels=3)
_BITS_AN_IMAGE = 1.44
"""So that about half of the bits are set."""
_BY_CHANCE = 1e-6


def thumbnail_hashes(split: Split) -> np.ndarray:
    """Of images that are not yet preprocessed, so that no option changes them."""
    return preprocessed(split, _THUMBNAIL)[0].image_hashes


@dataclass(frozen=True)
class TrainedImages:
    sketch: str
    """A Bloom filter that matches every second image in the world. It travels inside the weights, where it shows that
    many images are known, and says little of any one."""
    hashes: np.ndarray | None = None
    """The exact list, which stays in the run's folder."""

    @classmethod
    def of(cls, hashes: np.ndarray) -> "TrainedImages":
        bits = np.zeros(8 * round(_BITS_AN_IMAGE * len(hashes) / 8 + 1), bool)
        bits[hashes % np.uint64(len(bits))] = True
        return cls(base64.b64encode(np.packbits(bits).tobytes()).decode(), hashes)

    def hold_many_of(self, hashes: np.ndarray) -> bool:
        bits, hashes = np.unpackbits(np.frombuffer(base64.b64decode(self.sketch), np.uint8)), np.unique(hashes)
        hits = int(bits[hashes % np.uint64(len(bits))].sum())
        return bool(stats.binom.sf(hits - 1, len(hashes), bits.mean()) < _BY_CHANCE)
