"""What is done to an image before the model, and so before epsilon, applies. Nothing is done unasked."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageOps

from robust_cusp.data.limits import MAX_FILE_PIXELS, check_attacked_size
from robust_cusp.data.pixels import as_seen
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
            picture = (as_seen(picture) if picture.has_transparency_data else picture).convert(
                "L" if self.channels == 1 else "RGB"
            )
        return self._fitted(picture)

    def without_needless_steps(self, shape: tuple[int, int, int]) -> "Preprocessing":
        """Without those that would leave an image of this shape as it is."""
        channels = None if self.channels == shape[0] else self.channels
        return Preprocessing(channels=channels) if self._keeps(*shape[1:]) else replace(self, channels=channels)

    def _keeps(self, height: int, width: int) -> bool:
        return self.resize in (None, (height, width), min(height, width)) and self.crop in (None, (height, width))

    def _fitted(self, picture: Image.Image) -> Image.Image:
        if self.resize:
            height, width = self._resized(picture.height, picture.width)
            if height * width > MAX_FILE_PIXELS:
                raise InputError(
                    f"Resizing a {picture.height}x{picture.width} image would give {height}x{width} pixels, past the "
                    f"limit of {MAX_FILE_PIXELS:,}. Give --resize as HEIGHTxWIDTH."
                )
            picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return self._cropped(picture, *self.crop) if self.crop else picture

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.resize, int):
            return self.resize * height // min(height, width), self.resize * width // min(height, width)
        return self.resize or (height, width)

    def _cropped(self, picture: Image.Image, height: int, width: int) -> Image.Image:
        if height > picture.height or width > picture.width:
            raise InputError(
                f"A {height}x{width} crop does not fit in a {picture.height}x{picture.width} image. "
                "Give a smaller --crop or a larger --resize."
            )
        top, left = round((picture.height - height) / 2), round((picture.width - width) / 2)
        return picture.crop((left, top, left + width, top + height))


@dataclass(frozen=True)
class PaddedPreprocessing(Preprocessing):
    """As timm does it: an image that is smaller than the crop gets a border."""

    fit: str | None = None
    """With "inside" or "around", it keeps its proportions and just fits so to `resize`."""
    border: tuple[int, ...] = (0, 0, 0)

    def describe(self) -> str:
        steps = super().describe()
        return steps.replace("resized to", f"fitted {self.fit}") + " or padded" if self.fit else steps

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if not self.fit or not isinstance(self.resize, tuple):
            return super()._resized(height, width)
        ratio = (max if self.fit == "inside" else min)(height / self.resize[0], width / self.resize[1])
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _cropped(self, picture: Image.Image, height: int, width: int) -> Image.Image:
        across, down = max(0, width - picture.width), max(0, height - picture.height)
        sides = (across // 2, down // 2, across - across // 2, down - down // 2)
        colour = self.border if picture.mode == "RGB" and len(self.border) == 3 else self.border[0]
        return super()._cropped(ImageOps.expand(picture, sides, colour), height, width)


@dataclass(frozen=True, kw_only=True)
class ProcessorSteps(Preprocessing):
    """A library's own processor does the geometry. `resize` and `crop` only tell the size that it gives every picture,
    if there is one."""

    name: str
    fit: Callable[[Image.Image], Image.Image]

    def describe(self) -> str:
        size = f" to {self.crop[0]}x{self.crop[1]}" if self.crop else ""
        converted = f"{Preprocessing(channels=self.channels).describe()}, " if self.channels else ""
        return f"{converted}fitted{size} by its own {self.name}"

    def _keeps(self, height: int, width: int) -> bool:
        if self.crop not in (None, (height, width)):
            return False
        noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        picture = Preprocessing(channels=self.channels).apply(Image.fromarray(noise))
        return np.array_equal(np.asarray(self.fit(picture)), np.asarray(picture))

    def _fitted(self, picture: Image.Image) -> Image.Image:
        return self.fit(picture)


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
