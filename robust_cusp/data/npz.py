"""`.npz` archives with images in `x`, labels in `y` and, if they like, names in `classes`."""

import math
import shutil
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from robust_cusp.data.arrays import ArrayImages, DiskArray, as_labels
from robust_cusp.data.limits import MAX_ARRAY_BYTES, MAX_RESIDENT_BYTES, check_bytes, check_image_count
from robust_cusp.data.split import Split
from robust_cusp.errors import InputError, first_line


def read_npz(path: Path, layout: str | None = None) -> Split:
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            if not {"x", "y"} <= set(keys):
                raise InputError(
                    f"{path} holds the arrays {keys[:8]}, not x and y. "
                    "Save it with numpy.savez(file, x=images, y=labels)."
                )
            images = _unpack(archive, "x", MAX_ARRAY_BYTES)
            source = ArrayImages(images, str(path), layout)
            labels = as_labels(_unpack(archive, "y", MAX_RESIDENT_BYTES // 4)[...], images.shape[0], str(path))
            names: Iterable[str] = (
                _unpack(archive, "classes", 2**26)[...].astype(str).ravel() if "classes" in keys else []
            )
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, OSError) as error:
        raise InputError(
            f"{path} cannot be read as an .npz archive ({first_line(error)}). Copy or save it again."
        ) from error
    return Split.whole(source, labels, tuple(map(str, names)))


def _unpack(archive: zipfile.ZipFile, key: str, limit: int) -> DiskArray:
    """Stream one array to a temporary file, once its header has shown that it is within the limits."""
    origin = f"The array {key} in {archive.filename}"
    with archive.open(f"{key}.npy") as member:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(member)
        if dtype.hasobject:
            raise InputError(
                f"{origin} holds Python objects, and reading those could run code. "
                "Save it as a plain array of numbers or strings, with all images at one size."
            )
        size = math.prod(shape) * dtype.itemsize
        check_bytes(size, limit, origin)
        if key == "x" and shape:
            check_image_count(shape[0], origin)
        if archive.getinfo(member.name).file_size - member.tell() != size:
            raise EOFError(f"the array {key} is not as long as its header says")
        array = DiskArray(shape, dtype, fortran_order)
        shutil.copyfileobj(member, array.file)
    return array
