"""Arrays as users keep them: any number type and layout, read as float32 (N, C, H, W) in [0, 1]."""

import math
from typing import Any

import numpy as np

from robust_cusp.data.limits import MAX_CLASSES, check_image_count
from robust_cusp.data.options import DataOptions
from robust_cusp.data.pixels import PixelScale
from robust_cusp.data.scratch import ScratchFile
from robust_cusp.data.split import VALUES_PER_READ
from robust_cusp.errors import InputError


class DiskArray(ScratchFile):
    """An array in a temporary file. It is mapped anew for each read, so its pages do not pile up in memory."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, fortran_order: bool = False) -> None:
        super().__init__()
        self.shape, self.dtype, self.fortran_order = shape, dtype, fortran_order

    def __getitem__(self, rows: Any) -> np.ndarray:
        order: Any = "F" if self.fortran_order else "C"
        return np.array(np.memmap(self.file, self.dtype, "r", shape=self.shape, order=order)[rows])


class ArrayImages:
    def __init__(self, array: np.ndarray | DiskArray, origin: str, options: DataOptions) -> None:
        self._array = array
        self._axes = _axes_to_nchw(array.shape, origin, options.layout)
        padded = array.shape if len(array.shape) == 4 else (*array.shape, 1)
        channels, height, width = (padded[axis] for axis in self._axes[1:])
        self.count, self.shape = array.shape[0], (channels, height, width)
        check_image_count(array.shape[0], origin)
        rows = max(1, VALUES_PER_READ // math.prod(self.shape))
        parts = (array[start : start + rows] for start in range(0, array.shape[0], rows))
        self._scale = PixelScale.of(parts, origin, options.bit_depth)

    def read(self, positions: np.ndarray) -> np.ndarray:
        images = self._scale.unit(self._array[positions])
        images = (images if images.ndim == 4 else images[..., None]).transpose(self._axes)
        # Adding zero turns -0.0, which would hash differently, into 0.0.
        return np.ascontiguousarray(images.clip(0, 1) + np.float32(0))


def _axes_to_nchw(shape: tuple[int, ...], origin: str, layout: str | None) -> tuple[int, int, int, int]:
    if len(shape) not in (3, 4) or 0 in shape[1:]:
        raise InputError(
            f"The images in {origin} have shape {shape}. Reshape them to (N, H, W), (N, H, W, C) or (N, C, H, W)."
        )
    if len(shape) == 4 and layout is None:
        for channel_counts in ((1, 3), (2, 4)):
            first, last = shape[1] in channel_counts, shape[3] in channel_counts
            if first or last:
                break
        if first == last:
            raise InputError(
                f"The images in {origin} have shape {shape}, which does not show where the channels are. "
                "Say so with --layout nchw or --layout nhwc."
            )
        layout = "nchw" if first else "nhwc"
    return (0, 1, 2, 3) if len(shape) == 4 and layout == "nchw" else (0, 3, 1, 2)


def as_labels(array: np.ndarray, count: int, origin: str) -> np.ndarray:
    """Class numbers, from whole numbers of any type, a column of them, or one-hot rows."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"The labels in {origin} are of type {array.dtype}. Save them as class numbers from 0.")
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim not in (1, 2) or len(array) != count:
        raise InputError(f"{origin} has {count:,} images but labels of shape {array.shape}. Give one label an image.")
    if array.ndim == 2:
        if not (((array == 0) | (array == 1)).all() and (array.sum(axis=1) == 1).all()):
            raise InputError(f"The labels in {origin} are rows, but not one-hot. Give one class number an image.")
        array = array.argmax(axis=1)
    values = array.astype(np.float64)
    bad = ~((values == np.rint(values)) & (values >= 0) & (values < MAX_CLASSES))
    if bad.any():
        raise InputError(
            f"Image {int(bad.argmax())} in {origin} has the label {array[bad][0]}. "
            f"Labels must be whole numbers from 0 to {MAX_CLASSES - 1:,}."
        )
    return values.astype(np.int64)
