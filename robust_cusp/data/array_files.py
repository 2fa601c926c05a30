"""Images and labels in an `.npz` archive, or in `.npy` files side by side."""

import math
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np

from robust_cusp.data.arrays import ArrayImages, DiskArray, as_labels
from robust_cusp.data.classes import ClassMap, map_classes
from robust_cusp.data.limits import MAX_ARRAY_BYTES, MAX_RESIDENT_BYTES, check_bytes, check_image_count
from robust_cusp.data.names import first_named, paired_names, split_kind
from robust_cusp.data.options import DataOptions
from robust_cusp.data.parts import WHOLE, from_parts, parts_in
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError, first_line
from robust_cusp.runtime.storage import open_zip

_NAME_KEYS = ("classnames", "labelnames", "targetnames")
_LABEL_BYTES, _NAME_BYTES = MAX_RESIDENT_BYTES // 4, 2**26


def read_npz(path: Path, options: DataOptions) -> Dataset:
    with readable_arrays(path), open_zip(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]

        def unpack(key: str, limit: int) -> DiskArray:
            with archive.open(f"{key}.npy") as member:
                return unpacked_array(
                    member, archive.getinfo(member.name).file_size, f"The array {key} in {path}", limit
                )

        pairs = {WHOLE: ("arr_0", "arr_1")} if keys == ["arr_0", "arr_1"] else paired_names(keys)
        if not pairs:
            raise InputError(
                f"{path} holds the arrays {keys[:8]}, and their names do not say which are images and which labels. "
                "Save it with numpy.savez(file, x=images, y=labels)."
            )
        return _dataset(path.name, str(path), pairs, keys, unpack, options)


def read_npy(path: Path, options: DataOptions) -> Dataset:
    """A folder of them, or one of a pair such as `x_test.npy` and `y_test.npy`."""
    files = {file.stem: file for file in sorted((path if path.is_dir() else path.parent).glob("[!.]*.npy"))}
    pairs = paired_names(files)
    if path.is_file():
        pairs = next(({WHOLE: pair} for pair in pairs.values() if path.stem in pair), {})
    if not pairs:
        raise InputError(
            f"{path} has no pair of images and labels. Name two files alike, such as x_test.npy and y_test.npy, or "
            "images.npy and labels.npy."
        )

    def unpack(key: str, limit: int) -> DiskArray:
        with readable_arrays(files[key]), files[key].open("rb") as file:
            return unpacked_array(file, files[key].stat().st_size, str(files[key]), limit)

    return _dataset(path.resolve().name, str(path), pairs, list(files), unpack, options)


def _dataset(
    name: str,
    origin: str,
    pairs: dict[str, tuple[str, str]],
    keys: list[str],
    unpack: Callable[[str, int], DiskArray],
    options: DataOptions,
) -> Dataset:
    if WHOLE in pairs:  # x and y are for training beside x_test or x_val, and for testing beside x_train
        splits = {part: pair for part, pair in pairs.items() if split_kind(part)}
        own = WHOLE if not splits else "test" if set(map(split_kind, splits)) == {"train"} else "train"
        pairs = {own: pairs[WHOLE]} | splits

    def texts(key: str, limit: int) -> list[str]:
        return unpack(key, limit)[...].astype(str).ravel().tolist()

    names = texts("classes", _NAME_BYTES) if "classes" in keys else []
    if not names and (key := first_named(keys, _NAME_KEYS)):
        with suppress(InputError):  # an array under these names may be anything
            names = found if len(set(found := texts(key, _NAME_BYTES))) == len(found) else []

    @cache
    def named_classes() -> ClassMap:
        spellings = (text for _, key in pairs.values() for text in texts(key, _LABEL_BYTES))
        return map_classes(spellings, options.classes or tuple(names), origin)

    def read(part: str) -> Split:
        images, labels = unpack(pairs[part][0], MAX_ARRAY_BYTES), unpack(pairs[part][1], _LABEL_BYTES)[...]
        source, own = ArrayImages(images, origin, options), tuple(names)
        if labels.dtype.kind in "US":
            labels, own = named_classes().labels(labels.astype(str).ravel().tolist()), named_classes().names
        return Split.whole(source, as_labels(labels, images.shape[0], origin), own)

    if WHOLE in pairs and "split" in keys and (parts := parts_in("split", texts("split", _LABEL_BYTES))):
        if len(whole := read(WHOLE)) != len(parts):
            raise InputError(
                f"{origin} has {len(whole):,} images, but {len(parts):,} entries in split. Mend or drop it."
            )
        dataset = from_parts(name, dict.fromkeys(parts), lambda part: whole.rebased(np.array(parts) == part), options)
    else:
        dataset = from_parts(name, pairs, read, options)
    has_text_labels = bool(named_classes.cache_info().currsize)
    return named_classes().marked(dataset) if has_text_labels else dataset


@contextmanager
def readable_arrays(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, OSError) as error:
        raise InputError(
            f"{path} cannot be read as NumPy data ({first_line(error)}). Copy or save it again."
        ) from error


def unpacked_array(file: IO[bytes], length: int, origin: str, limit: int) -> DiskArray:
    """Stream one array to a temporary file, once its header has shown that it is within the limits."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{origin} holds Python objects, and reading those could run code. "
            "Save it as a plain array of numbers or strings, with all images at one size."
        )
    size = math.prod(shape) * dtype.itemsize
    check_bytes(size, limit, origin)
    if shape:
        check_image_count(shape[0], origin)
    if length - file.tell() != size:
        raise EOFError("an array is not as long as its header says")
    array = DiskArray(shape, dtype, fortran_order)
    shutil.copyfileobj(file, array)
    return array
