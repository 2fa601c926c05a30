"""Sizes past which input is refused before anything is allocated for it."""

from robust_cusp.errors import InputError

MAX_FILE_PIXELS = 80_000_000
MAX_ATTACKED_PIXELS = 2048 * 2048
MAX_ARRAY_BYTES = 32 * 2**30
MAX_RESIDENT_BYTES = 8 * 2**30
MAX_CSV_BYTES = 256 * 2**20
MAX_IMAGES = 2_000_000
MAX_CLASSES = 100_000


def check_image_count(count: int, origin: str) -> None:
    if count == 0:
        raise InputError(f"{origin} holds no images. Point --data at labelled images.")
    if count > MAX_IMAGES:
        raise InputError(f"{origin} holds {count:,} images; the limit is {MAX_IMAGES:,}. Use a part of them.")


def check_bytes(size: int, limit: int, origin: str) -> None:
    if size > limit:
        raise InputError(
            f"{origin} needs {size / 2**30:,.2f} GiB; the limit is {limit / 2**30:g} GiB. Use fewer or smaller images."
        )


def check_attacked_size(height: int, width: int) -> None:
    if height * width > MAX_ATTACKED_PIXELS:
        raise InputError(
            f"The images are {height}x{width}; the limit for a model's input is {MAX_ATTACKED_PIXELS:,} pixels. "
            "Give the size that the model takes with --resize."
        )
