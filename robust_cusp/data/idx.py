"""Folders of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import hashlib
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from robust_cusp.data.arrays import ArrayImages, as_labels
from robust_cusp.data.limits import MAX_RESIDENT_BYTES, check_bytes
from robust_cusp.data.options import DataOptions
from robust_cusp.data.parts import from_parts
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError, first_line

FASHION_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
# IDX files carry no class names, so Fashion-MNIST is recognised by its test labels.
_FASHION_TEST_LABELS = "3d0e6c6ea990b53b"
_FILE_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$", re.IGNORECASE)
_UNSIGNED_BYTES = b"\x00\x00\x08"


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files, by ("train" or "test", "images" or "labels")."""
    found = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file() and (match := _FILE_NAME.search(path.name)):
            found["train" if match[1].lower() == "train" else "test", match[2].lower()] = path
    return found


def read_idx_folder(folder: Path, name: str, options: DataOptions) -> Dataset:
    files = idx_files(folder)
    arrays = {}
    for part in sorted({part for part, _ in files}):
        for content in ("images", "labels"):
            if (part, content) not in files:
                raise InputError(f"{folder} lacks the IDX file of its {part} {content}. Put it beside the others.")
        images = read_idx(files[part, "images"])
        source = ArrayImages(images, str(files[part, "images"]), options)
        arrays[part] = source, as_labels(read_idx(files[part, "labels"]), len(images), str(folder))
    digests = {hashlib.sha256(labels.astype(np.uint8).tobytes()).hexdigest()[:16] for _, labels in arrays.values()}
    names = FASHION_CLASSES if _FASHION_TEST_LABELS in digests else ()
    return from_parts(name, arrays, lambda part: Split.whole(*arrays[part], names), options)


def read_idx(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, dimensions = struct.unpack(">3sB", file.read(4))
            if magic != _UNSIGNED_BYTES:
                raise ValueError("it does not begin like an IDX file of bytes")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            check_bytes(math.prod(shape), MAX_RESIDENT_BYTES, str(path))
            return np.frombuffer(file.read(math.prod(shape) + 1), dtype=np.uint8).reshape(shape)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Copy or download it again.") from error
