"""The picture that CUSP's surrogate is taught to draw for each class."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from robust_cusp.data.pictures import SUFFIXES, PictureFiles
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.errors import InputError, unknown_name

FAMILIES = ("digits", "names", "orthogonal", "random", "separated", "qr")
_DEFAULT_SIZES = {"names": (16, 32), "qr": (21, 21)}
_LETTERS_PER_LINE = 6


def make_patterns(family: str, class_names: Sequence[str], size: tuple[int, int] | None = None) -> Tensor:
    """One pattern for each class, (classes, C, H, W) in [0, 1]. `family` may be a folder with a picture for each."""
    height, width = size or _DEFAULT_SIZES.get(family, (16, 16))
    classes = len(class_names)
    if family == "digits":
        patterns = np.stack([_text(str(label), height, width) for label in range(classes)])
    elif family == "names":
        patterns = np.stack([_text(name, height, width) for name in class_names])
    elif family == "orthogonal":
        patterns = _orthogonal(classes, height * width)
    elif family == "random":
        patterns = np.random.default_rng(0).random((classes, height * width)) < 0.5
    elif family == "separated":
        patterns = _separated(classes, height * width)
    elif family == "qr":
        patterns = np.stack([_qr_code(label, height, width) for label in range(classes)])
    elif Path(family).is_dir():
        patterns = _from_folder(Path(family), class_names, (height, width))
    else:
        raise unknown_name("pattern family or folder", family, FAMILIES)
    if len(np.unique(patterns.reshape(classes, -1), axis=0)) < classes:
        raise InputError(
            f"At {height}x{width}, two classes get the same {family} pattern. "
            "Give a larger --pattern-size, or use --patterns separated."
        )
    return torch.from_numpy(patterns.astype(np.float32)).reshape(classes, -1, height, width)


def _text(text: str, height: int, width: int) -> np.ndarray:
    if len(text) > _LETTERS_PER_LINE:
        middle = math.ceil(len(text) / 2)
        text = f"{text[:middle].strip()}\n{text[middle:].strip()}"
    canvas = Image.new("L", (64 * len(text) + 64, 224))
    ImageDraw.Draw(canvas).text((16, 16), text, fill=255, font=ImageFont.load_default(64), stroke_width=1, spacing=0)
    ink = canvas.crop(canvas.getbbox())
    # Letters may be stretched, but only so far that a 1 does not become a block.
    ink_width = max(1, min(width - 2, round(1.4 * ink.width * (height - 2) / ink.height)))
    ink = ink.resize((ink_width, max(1, height - 2)), Image.Resampling.BOX)
    pattern = Image.new("L", (width, height))
    pattern.paste(ink, ((width - ink.width) // 2, (height - ink.height) // 2))
    return np.asarray(pattern) > 110


def _orthogonal(classes: int, pixels: int) -> np.ndarray:
    if classes > pixels:
        raise InputError(f"{classes} orthogonal patterns need at least {classes} pixels. Give a larger --pattern-size.")
    return np.arange(pixels) // (pixels // classes) == np.arange(classes)[:, None]


def _separated(classes: int, pixels: int) -> np.ndarray:
    """Hadamard codewords: any two differ in half of their pixels or more, near the most that many codes can."""
    from scipy.linalg import hadamard

    order = 2 ** math.ceil(math.log2(max(classes, 2)))
    # The first column is the same in every codeword, so it would separate nothing.
    codewords = hadamard(order, dtype=np.int8)[:classes, 1:] > 0
    generator = np.random.default_rng(0)
    # One mask over all of them keeps their distances, and keeps the first from being blank.
    return codewords[:, generator.permutation(np.arange(pixels) % (order - 1))] ^ (generator.random(pixels) < 0.5)


def _qr_code(label: int, height: int, width: int) -> np.ndarray:
    import segno

    modules = np.array(segno.make_qr(str(label), error="h", version=1).matrix, dtype=np.uint8)
    if min(height, width) < len(modules):
        raise InputError(f"A QR code needs {len(modules)}x{len(modules)} pixels. Give a larger --pattern-size.")
    return np.asarray(Image.fromarray(1 - modules).resize((width, height), Image.Resampling.NEAREST))


def _from_folder(folder: Path, class_names: Sequence[str], size: tuple[int, int]) -> np.ndarray:
    files = {file.stem: file for file in sorted(folder.iterdir()) if file.suffix.lower() in SUFFIXES}
    paths = []
    for label, name in enumerate(class_names):
        path = files.get(name) or files.get(str(label))
        if path is None:
            raise InputError(f"{folder} has no picture for the class {name!r}. Add one named {label}.png.")
        paths.append(path)
    channels = PictureFiles.checked(paths, bit_depth=16).channels  # any depth is let through, since no option sets it
    pictures = PictureFiles(paths, channels, Preprocessing(resize=size))
    return pictures.read(np.arange(len(paths)))
