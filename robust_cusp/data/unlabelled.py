"""One array of images with no labels, from a file or from Python."""

import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robust_cusp.data.array_files import readable_arrays, unpacked_array
from robust_cusp.data.arrays import ArrayImages, DiskArray
from robust_cusp.data.in_memory import as_array
from robust_cusp.data.limits import MAX_ARRAY_BYTES
from robust_cusp.data.names import LABEL_WORDS, words
from robust_cusp.data.options import DataOptions
from robust_cusp.errors import InputError, first_line
from robust_cusp.runtime.storage import open_zip


def read_unlabelled(given: Any, option: str, options: DataOptions) -> ArrayImages:
    if not isinstance(given, str):
        return ArrayImages(as_array(given), option, options)
    path = Path(given).expanduser()
    if not path.is_file() or path.suffix.lower() not in _READERS:
        raise InputError(f"{option} {given} is no file that ends in {', '.join(_READERS)}. Check the path.")
    with readable_arrays(path):
        return ArrayImages(_READERS[path.suffix.lower()](path), str(path), options)


def _from_npy(path: Path) -> DiskArray:
    with path.open("rb") as file:
        return unpacked_array(file, path.stat().st_size, str(path), MAX_ARRAY_BYTES)


def _from_npz(path: Path) -> DiskArray:
    with open_zip(path) as archive:
        name = _attacked([name.removesuffix(".npy") for name in archive.namelist()], path)
        with archive.open(f"{name}.npy") as member:
            return unpacked_array(member, archive.getinfo(member.name).file_size, str(path), MAX_ARRAY_BYTES)


def _from_torch(path: Path) -> np.ndarray:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is not a tensor from torch.save ({first_line(error)}). Save it again.") from error
    return as_array(content[_attacked(list(content), path)] if isinstance(content, Mapping) else content)


def _attacked(names: list[str], path: Path) -> str:
    """Clean images often lie beside the attacked ones, so only a name that says which is taken."""
    images = [name for name in names if set(words(str(name))).isdisjoint([*LABEL_WORDS, "preds", "predictions"])]
    meant = images if len(images) == 1 else [name for name in images if re.search("(?i)adv|attack", str(name))]
    if len(meant) != 1:
        raise InputError(f"{path} holds {names[:8]}, so it is unclear which are the attacked images. Save those alone.")
    return meant[0]


_READERS: dict[str, Callable[[Path], np.ndarray | DiskArray]] = {
    ".npy": _from_npy,
    ".npz": _from_npz,
    ".pt": _from_torch,
    ".pth": _from_torch,
}
