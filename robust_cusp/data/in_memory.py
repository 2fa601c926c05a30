"""Tensors, a `Dataset` or a `DataLoader` from a Python caller."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import IterableDataset

from robust_cusp.data.arrays import ArrayImages, DiskArray, as_labels
from robust_cusp.data.limits import MAX_ARRAY_BYTES, check_bytes, check_image_count
from robust_cusp.data.names import IMAGE_WORDS, LABEL_WORDS, first_named
from robust_cusp.data.options import DataOptions
from robust_cusp.data.pixels import as_seen
from robust_cusp.data.split import Split
from robust_cusp.errors import InputError

_ORIGIN = "the data"
_FORMS = "Give (images, labels), or a Dataset or DataLoader that yields such pairs or dicts."


def read_python_data(data: Any, options: DataOptions) -> Split:
    """A Dataset or DataLoader is read once, into a temporary file: its order and any random transforms then stay
    fixed for the whole sweep, and memory does not follow its size."""
    if options.split:
        raise InputError("split is for data in files. Pass the images to attack themselves.")
    if isinstance(data, Mapping) or (isinstance(data, tuple | list) and len(data) == 2 and _is_images(data[0])):
        images: np.ndarray | DiskArray
        images, labels = _pair(data, options)
    elif isinstance(data, TorchDataset):
        items = data if isinstance(data, IterableDataset) else (data[index] for index in range(len(data)))  # type: ignore[arg-type]
        images, labels = _spooled(
            (image[None], label[None]) for image, label in (_pair(item, options) for item in items)
        )
    elif isinstance(data, Iterable) and not hasattr(data, "shape"):
        pairs = (_pair(item, options) for item in data)
        images, labels = _spooled(
            (image, label) if label.ndim else (image[None], label[None]) for image, label in pairs
        )
    else:
        raise InputError(f"The data is a {type(data).__name__}. {_FORMS}")
    source = ArrayImages(images, _ORIGIN, options)
    return Split.whole(source, as_labels(labels, images.shape[0], _ORIGIN), options.classes)


def _is_images(values: Any) -> bool:
    """An array, or a list of images, as against a first pair of an image and its label."""
    return hasattr(values, "shape") or (isinstance(values, list) and len(values) > 2)


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu().numpy()
    if isinstance(values, list) and values and isinstance(values[0], Image.Image | torch.Tensor):
        values = [as_array(value) for value in values]
    try:
        return np.asarray(as_seen(values) if isinstance(values, Image.Image) else values)
    except ValueError as error:
        raise InputError("The data holds images of different sizes or channels. Give them all one shape.") from error


def _pair(item: Any, options: DataOptions) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(item, Mapping):
        keys = (
            first_named(item, ("pixelvalues", *IMAGE_WORDS[1:], "x")),
            options.label_column or first_named(item, (*LABEL_WORDS[1:], "y")),
        )
        if not all(key in item for key in keys):
            raise InputError(
                f"The data has the keys {list(item)[:8]}. Call the images pixel_values or image, and the labels "
                "label, or name their key with label_column."
            )
        item = [item[key] for key in keys]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"The data yields a {type(item).__name__}. {_FORMS}")
    return as_array(item[0]), as_array(item[1])


def _spooled(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[DiskArray, np.ndarray]:
    spool, labels = None, []
    for images, batch_labels in batches:
        spool = spool or DiskArray((0, *images.shape[1:]), images.dtype)
        if (
            images.shape[1:] != spool.shape[1:]
            or images.dtype != spool.dtype
            or batch_labels.shape[:1] != images.shape[:1]
        ):
            raise InputError(
                f"The data yields images of shape {images.shape} and type {images.dtype} with labels of shape "
                f"{batch_labels.shape}. Give every image one size and type, and one label."
            )
        spool.shape = (spool.shape[0] + len(images), *spool.shape[1:])
        check_bytes(math.prod(spool.shape) * spool.dtype.itemsize, MAX_ARRAY_BYTES, "The data")
        check_image_count(spool.shape[0], "The data")
        spool.write(images.tobytes())
        labels.append(batch_labels)
    if spool is None:
        raise InputError(f"The data is empty. {_FORMS}")
    return spool, np.concatenate(labels)
