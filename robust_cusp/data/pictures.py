"""Picture files, decoded when they are needed."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from robust_cusp.data.limits import MAX_FILE_PIXELS, check_attacked_size
from robust_cusp.data.preprocessing import PreprocessedImages, Preprocessing, from_picture, without_needless_steps
from robust_cusp.data.split import Split
from robust_cusp.errors import InputError, first_line

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Naming the formats keeps Pillow from handing a mislabelled file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_GREY_MODES = {"1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L"}


@dataclass(frozen=True)
class PictureFiles:
    paths: list[Path]
    channels: int
    steps: Preprocessing = field(default_factory=Preprocessing)

    @classmethod
    def checked(cls, paths: list[Path]) -> "PictureFiles":
        """Read every header now, so that a file that is too large or no picture stops the run at once."""
        modes = set()
        for path in paths:
            with _opened(path) as picture:
                modes.add(picture.mode)
        return cls(paths, 1 if modes <= _GREY_MODES else 3)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        picture = self._prepared(self.paths[0])
        return len(picture.getbands()), picture.height, picture.width

    def read(self, positions: np.ndarray) -> np.ndarray:
        check_attacked_size(*self.shape[1:])
        images = np.empty((len(positions), *self.shape), dtype=np.float32)
        for row, position in enumerate(positions):
            picture = self._prepared(self.paths[position])
            if (picture.height, picture.width) != self.shape[1:]:
                raise InputError(
                    f"{self.paths[position]} is {picture.height}x{picture.width}, but {self.paths[0].name} is "
                    f"{self.shape[1]}x{self.shape[2]}. Images are never resized unasked: "
                    "give the size that the model takes with --resize."
                )
            images[row] = from_picture(picture)
        return images

    def _prepared(self, path: Path) -> Image.Image:
        return replace(self.steps, channels=self.steps.channels or self.channels).apply(decode(path))


def preprocessed(split: Split, steps: Preprocessing) -> tuple[Split, Preprocessing]:
    """The split as a model sees it, and the steps that really change it."""
    source = split.source
    if isinstance(source, PictureFiles):
        steps = replace(steps, channels=None) if steps.channels == source.channels else steps
        if steps != source.steps:
            split = replace(split, source=replace(source, steps=steps))
    else:
        steps = without_needless_steps(steps, source.shape)
        if steps.describe() != "none":
            split = replace(split, source=PreprocessedImages(source, steps))
    check_attacked_size(*split.shape[1:])
    return split, steps


def decode(path: Path) -> Image.Image:
    """The picture upright, at 8 bits a channel."""
    with _opened(path) as file:
        picture = ImageOps.exif_transpose(file)
    if picture.mode == "F":
        raise InputError(f"{path} holds floats, whose range is unknown. Save the images as an .npz with pixels 0 to 1.")
    if picture.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255 instead of scaling them.
        return Image.fromarray(np.rint(np.asarray(picture) / 257).clip(0, 255).astype(np.uint8))
    return picture.convert("RGBA") if picture.mode == "P" else picture


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has more than {MAX_FILE_PIXELS:,} pixels, the limit for one file. Shrink it.")
    Image.init()
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as picture,
        ):
            if picture.width * picture.height > MAX_FILE_PIXELS:
                raise too_large
            yield picture
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a picture ({first_line(error)}). Replace or remove it.") from error
