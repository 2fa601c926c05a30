"""Attacked images on disk: one `.npy` file for each model, attack and epsilon, filled a chunk at a time."""

import io
import math
import shutil
import tempfile
import weakref
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from robust_cusp.attacks.registry import TRANSFER

KEPT_UNASKED = 2**29
"""Bytes of images that a run from Python keeps in a temporary folder without `save_images`."""
_FLOAT32 = np.dtype("<f4")


def image_file(model_number: int, attack: str, score: str | None, eps: float) -> str:
    return "/".join([f"model-{model_number}", *attack.split(":"), *filter(None, [score]), f"{float(eps)!r}.npy"])


def image_index(samples: pd.DataFrame) -> pd.DataFrame:
    keys = ["model", "attack", "norm", "eps", "target_score"]
    cells, models = samples.loc[samples["attack"] != TRANSFER, keys].drop_duplicates(), list(samples["model"].unique())
    files = [
        image_file(models.index(cell.model), cell.attack, cell.target_score, cell.eps)
        for cell in cells.fillna({"target_score": ""}).itertuples()
    ]
    return cells.assign(file=files)[["file", *keys]]


@dataclass(frozen=True)
class Segment:
    """Consecutive images of one file."""

    file: str
    shape: tuple[int, ...]
    """The whole file's."""
    start: int
    count: int
    checksum: int

    @classmethod
    def of(cls, file: str, total: int, start: int, images: np.ndarray) -> "Segment":
        return cls(file, (total, *images.shape[1:]), start, len(images), zlib.crc32(np.ascontiguousarray(images).data))

    @property
    def header(self) -> bytes:
        fields = {"descr": _FLOAT32.str, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), fields)
        return buffer.getvalue()

    def offset(self, row: int) -> int:
        return len(self.header) + row * math.prod(self.shape[1:]) * _FLOAT32.itemsize


class ImageFolder:
    """Files are written and read, not mapped: a full disk then raises an error, and no pages pile up in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def temporary(cls) -> "ImageFolder":
        folder = cls(Path(tempfile.mkdtemp(prefix="robust-cusp-")))
        weakref.finalize(folder, shutil.rmtree, folder.path, ignore_errors=True)
        return folder

    def room(self) -> int:
        """In bytes, with what it holds already."""
        self.path.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(self.path).free + sum(file.stat().st_size for file in self.path.rglob("*.npy"))

    def write(self, segment: Segment, content: bytes) -> None:
        (path := self.path / segment.file).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("r+b") as file:
            file.write(segment.header)
            file.seek(segment.offset(segment.start))
            file.write(content)

    def read(self, segment: Segment) -> bytes | None:
        """None if it is absent or damaged."""
        start, stop = (segment.offset(row) for row in (segment.start, segment.start + segment.count))
        with suppress(FileNotFoundError), (self.path / segment.file).open("rb") as file:
            if file.read(len(segment.header)) == segment.header:
                file.seek(start)
                return content if zlib.crc32(content := file.read(stop - start)) == segment.checksum else None
        return None
