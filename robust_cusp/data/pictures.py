"""Picture files, decoded when they are needed."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, Protocol

import numpy as np
from PIL import Image, ImageOps

from robust_cusp.data.limits import MAX_FILE_PIXELS, check_attacked_size
from robust_cusp.data.pixels import DEEP_MODES, GREY_MODES, PixelScale, as_seen
from robust_cusp.data.preprocessing import PreprocessedImages, Preprocessing, from_picture
from robust_cusp.data.split import Split
from robust_cusp.data.zipped import Unpacked
from robust_cusp.errors import InputError, first_line

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
FORMAT_NAMES = "PNG, JPEG, TIFF, BMP, GIF, WebP, AVIF or PPM"
# Naming the formats keeps Pillow from handing a mislabelled file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
# Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
_OTHER_BYTE = {
    f"{mode};16{order}": f"{mode};16{other}" for mode in ("RGB", "RGBA", "RGBX") for order, other in ("BL", "LB", "NB")
}
_KEPT_BYTES, _ENTRY_BYTES = 2**26, 200
_BILEVEL = "1"
"""The mode of files that say themselves that 1 is white."""


class File(Protocol):
    def open(self, mode: Any) -> IO[bytes]: ...


@dataclass(frozen=True)
class PictureFiles:
    paths: Sequence[File]
    channels: int
    steps: Preprocessing = field(default_factory=Preprocessing)
    scale: PixelScale = field(default_factory=PixelScale)
    """For the files with more than 8 bits a channel."""
    byte_scale: PixelScale = field(default_factory=PixelScale)
    """For those with 8 bits, which may hold fewer."""
    owner: object = None
    """Whatever must stay alive for the files to exist."""
    _decoded: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The first that were read, in 8 bits. A run reads each image several times."""

    @classmethod
    def checked(cls, paths: Sequence[File], bit_depth: int | None = None) -> "PictureFiles":
        """Read every header now, so that a file that is too large or no picture stops the run at once."""
        modes, deep, of_bytes = set(), [], []
        for path in paths:
            with opened(path) as picture:
                modes.add(picture.mode)
                if _is_deep(picture):
                    deep.append(path)
                elif picture.mode != _BILEVEL:
                    of_bytes.append(path)
        files = cls(paths, 1 if modes <= GREY_MODES else 3, byte_scale=_byte_scale(of_bytes, bit_depth))
        if not deep:
            return files
        return replace(files, scale=PixelScale.of(map(_deep_values, deep), f"files such as {deep[0]}", bit_depth))

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        picture = self._prepared(self.paths[0])
        return len(picture.getbands()), picture.height, picture.width

    def read(self, positions: np.ndarray) -> np.ndarray:
        check_attacked_size(*self.shape[1:])
        images = np.empty((len(positions), *self.shape), dtype=np.float32)
        for row, position in enumerate(positions):
            if position in self._decoded:
                images[row] = self._decoded[position] / np.float32(255)
                continue
            picture = self._prepared(self.paths[position])
            if (picture.height, picture.width) != self.shape[1:]:
                steps = replace(self.steps, channels=None).describe()
                once = "" if steps == "none" else f", once {steps}"
                raise InputError(
                    f"{self.paths[position]} is {picture.height}x{picture.width}, but {self.paths[0]} is "
                    f"{self.shape[1]}x{self.shape[2]}{once}. Images are never resized unasked: "
                    "give the size that the model takes with --resize."
                )
            images[row] = from_picture(picture)
            if len(self._decoded) * (images[row].size + _ENTRY_BYTES) < _KEPT_BYTES:
                self._decoded[position] = np.rint(images[row] * 255).astype(np.uint8)
        return images

    def _prepared(self, path: File) -> Image.Image:
        with opened(path) as file:
            deep = _is_deep(file)
            picture = as_seen(Image.fromarray(self.scale.levels(_deep_values(path)).astype(np.uint8)) if deep else file)
            if self.byte_scale != PixelScale() and not deep and file.mode != _BILEVEL:
                picture = Image.fromarray(self.byte_scale.levels(np.asarray(picture)).astype(np.uint8))
        return replace(self.steps, channels=self.steps.channels or self.channels).apply(picture)


def preprocessed(split: Split, steps: Preprocessing) -> tuple[Split, Preprocessing]:
    """The split as a model sees it, and the steps that really change it."""
    source = split.source
    if isinstance(source, PictureFiles):
        steps = replace(steps, channels=None) if steps.channels == source.channels else steps
        if steps != source.steps:
            split = replace(split, source=replace(source, steps=steps))
    else:
        steps = steps.without_needless_steps(source.shape)
        if steps.describe() != "none":
            split = replace(split, source=PreprocessedImages(source, steps))
    check_attacked_size(*split.shape[1:])
    return split, steps


def source_files(split: Split, data_name: str) -> list[str]:
    """Each image's own file, or else the data's name."""
    source = split.source
    if not isinstance(source, PictureFiles):
        return [data_name] * len(split)
    temporary = f"{source.owner.folder.parent}{os.sep}" if isinstance(source.owner, Unpacked) else ""
    names = (str(source.paths[position]).removeprefix(temporary) for position in split.positions)
    return [name.encode(errors="backslashreplace").decode() for name in names]


def _raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def _is_deep(picture: Any) -> bool:
    return picture.mode in DEEP_MODES or any(str(_raw_mode(tile)) in _OTHER_BYTE for tile in picture.tile)


def _byte_scale(paths: Sequence[File], bit_depth: int | None) -> PixelScale:
    """White is 255, unless the user says that it is less, or no value is above 1. The first file usually shows that."""

    def values() -> Iterator[np.ndarray]:
        for path in paths:
            with opened(path) as picture:
                yield np.asarray(as_seen(picture))

    if not paths or (bit_depth >= 8 if bit_depth else any(found.max() > 1 for found in values())):
        return PixelScale()
    return PixelScale.of(values(), f"files such as {paths[0]}", bit_depth)


def _deep_values(path: File) -> np.ndarray:
    with opened(path) as picture:
        values = np.asarray(ImageOps.exif_transpose(picture))
    if values.ndim == 2:
        return values
    with opened(path) as picture:
        others = (_OTHER_BYTE[_raw_mode(tile)] for tile in picture.tile)
        picture.tile = [
            tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
            for tile, other in zip(picture.tile, others, strict=True)
        ]
        return (values.astype(np.uint16) << 8 | np.asarray(ImageOps.exif_transpose(picture)))[..., :3]


@contextmanager
def opened(path: File) -> Iterator[Any]:
    too_large = InputError(f"{path} has more than {MAX_FILE_PIXELS:,} pixels, the limit for one file. Shrink it.")
    Image.init()
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            path.open("rb") as file,
            Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as picture,
        ):
            if picture.width * picture.height > MAX_FILE_PIXELS:
                raise too_large
            yield picture
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path} cannot be read as a picture. Convert it to {FORMAT_NAMES}, or remove it.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a picture ({first_line(error)}). Replace or remove it.") from error
