"""What is done to an image before the model, and so before epsilon, applies. Nothing is done unasked."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from robust_cusp.data.limits import MAX_FILE_PIXELS, check_attacked_size
from robust_cusp.data.split import ImageSource
from robust_cusp.errors import InputError


@dataclass(frozen=True)
class Preprocessing:
    resize: int | tuple[int, int] | None = None
    """The shorter side, or height and width."""
    crop: tuple[int, int] | None = None
    interpolation: str = "bilinear"
    channels: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.resize, int) and self.crop is None:
            object.__setattr__(self, "crop", (self.resize, self.resize))
        for size in (self.resize, self.crop):
            if isinstance(size, tuple):
                check_attacked_size(*size)

    def describe(self) -> str:
        steps = []
        if self.channels:
            steps.append(f"converted to {'grey' if self.channels == 1 else 'RGB'}")
        if isinstance(self.resize, int):
            steps.append(f"shorter side resized to {self.resize} ({self.interpolation})")
        elif self.resize:
            steps.append(f"resized to {self.resize[0]}x{self.resize[1]} ({self.interpolation})")
        if self.crop:
            steps.append(f"centre {self.crop[0]}x{self.crop[1]} cropped")
        return ", ".join(steps) or "none"

    def apply(self, picture: Image.Image) -> Image.Image:
        if self.channels:
            picture = picture.convert("L" if self.channels == 1 else "RGB")
        if self.resize:
            if isinstance(self.resize, int):
                height, width = (self.resize * side // min(picture.size) for side in picture.size[::-1])
            else:
                height, width = self.resize
            if height * width > MAX_FILE_PIXELS:
                raise InputError(
                    f"Resizing a {picture.height}x{picture.width} image would give {height}x{width} pixels, past the "
                    f"limit of {MAX_FILE_PIXELS:,}. Give --resize as HEIGHTxWIDTH."
                )
            picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop:
            height, width = self.crop
            if height > picture.height or width > picture.width:
                raise InputError(
                    f"A {height}x{width} crop does not fit in a {picture.height}x{picture.width} image. "
                    "Give a smaller --crop or a larger --resize."
                )
            top, left = round((picture.height - height) / 2), round((picture.width - width) / 2)
            picture = picture.crop((left, top, left + width, top + height))
        return picture


def to_picture(image: np.ndarray) -> Image.Image:
    """An 8-bit picture from a (C, H, W) image in [0, 1]."""
    levels = np.rint(image * 255).astype(np.uint8)
    return Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))


def from_picture(picture: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(
        np.atleast_3d(np.asarray(picture, dtype=np.float32)).transpose(2, 0, 1) / np.float32(255)
    )


@dataclass(frozen=True)
class PreprocessedImages:
    """Arrays take the same 8-bit path as picture files, so both give the same result."""

    source: ImageSource
    steps: Preprocessing

    @property
    def shape(self) -> tuple[int, int, int]:
        channels, height, width = self.read(np.zeros(1, dtype=np.int64)).shape[1:]
        return channels, height, width

    def read(self, positions: np.ndarray) -> np.ndarray:
        originals = (self.source.read(position[None])[0] for position in positions)
        return np.stack([from_picture(self.steps.apply(to_picture(image))) for image in originals])


def without_needless_steps(steps: Preprocessing, shape: tuple[int, int, int]) -> Preprocessing:
    """Drop the steps that would leave an image of this shape as it is."""
    if steps.channels == shape[0]:
        steps = replace(steps, channels=None)
    size = shape[1:]
    if steps.resize in (None, size, min(size)) and steps.crop in (None, size):
        steps = replace(steps, resize=None, crop=None)
    return steps
