"""What an ONNX file says of its classes and pixels, as Ultralytics, Windows ML and scikit-learn write it."""

import ast
from contextlib import suppress
from dataclasses import replace

import onnx

from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.loading.onnx.input_form import InputForm

_NAME_KEYS = ("names", "class_names", "classes", "labels", "id2label")
_MOST_CHARACTERS = 10**7
_PIXEL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
}


def with_metadata(loaded: LoadedModel, model: onnx.ModelProto, form: InputForm) -> LoadedModel:
    entries = {entry.key.lower(): entry.value for entry in model.metadata_props}
    notes = list(loaded.notes)
    for key in _NAME_KEYS:
        if not loaded.class_names and (names := _names_in(entries.get(key, ""))):
            loaded = replace(loaded, class_names=names)
            notes.append(f"Its class names are read from the file's metadata ({key}).")
    if entries.get("image.bitmappixelformat", "").lower() == "bgr8":
        loaded = replace(loaded, bgr=True)
        notes.append("The file's metadata asks for blue first.")
    black, white = _PIXEL_RANGES.get(entries.get("image.nominalpixelrange", "").lower(), (0, 1))
    if (black, white) != (0, 1) and not form.in_bytes:
        loaded = replace(loaded, mean=(-black / (white - black),), std=(1 / (white - black),))
        notes.append(f"The file's metadata asks for pixels from {black} to {white}, unless --mean and --std are given.")
    return replace(loaded, notes=tuple(notes))


def _names_in(text: str) -> tuple[str, ...]:
    """A list of names, or a dict of them by the numbers from 0, in Python or JSON."""
    with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        names = ast.literal_eval(text[:_MOST_CHARACTERS])
        if isinstance(names, dict):
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number[number] for number in range(len(names))]
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return tuple(names)
    return ()
