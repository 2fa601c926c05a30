"""From the class names in users' folders and tables to the model's output numbers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from robust_cusp.data.limits import MAX_CLASSES
from robust_cusp.errors import InputError

_NUMBER = re.compile(r"\+?\d{1,15}([.,]\d*)?([eE][+-]\d{1,2})?")


@dataclass(frozen=True)
class ClassMap:
    label_of: dict[str, int]
    names: tuple[str, ...]
    note: str
    alphabetical: bool = False

    def labels(self, found: Iterable[str]) -> np.ndarray:
        return np.array([self.label_of[name] for name in found], dtype=np.int64)


def class_number(text: str) -> int | None:
    """Also for 3.0, 3,0 and 3.00E+00, as spreadsheets and NumPy write whole numbers."""
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    return int(value) if value is not None and value.is_integer() else None


def map_classes(found: Iterable[str], order: tuple[str, ...], origin: str) -> ClassMap:
    """Labels follow `order` if there is one; else numbers stand for themselves and names go alphabetically."""
    names = sorted(set(found))
    position = {name: label for label, name in enumerate(order)}
    if order and all(name in position for name in names):
        return ClassMap(position, order, "Labels follow the given order of classes.")
    numbers = {name: number for name in names if (number := class_number(name)) is not None}
    if len(numbers) == len(names):
        largest = max(numbers.values())
        if largest >= (len(order) or MAX_CLASSES):
            raise InputError(
                f"{origin} has the class {largest}, but labels can only run from 0 to "
                f"{(len(order) or MAX_CLASSES) - 1}. "
                "List every class, in the order of the model's outputs, with --classes."
            )
        return ClassMap(numbers, order, "Numeric class names are the labels.")
    if order:
        missing = next(name for name in names if name not in position)
        raise InputError(f"{origin} has the class {missing!r}, which is not among the model's classes or --classes.")
    if numbers:
        word = next(name for name in names if name not in numbers)
        raise InputError(
            f"{origin} has both numbered classes, such as {next(iter(numbers))!r}, and named ones, such as {word!r}. "
            "Remove the odd one, or list all classes in the order of the model's outputs with --classes."
        )
    alphabetical = {name: label for label, name in enumerate(names)}
    return ClassMap(alphabetical, tuple(names), "Class names in alphabetical order are the labels.", alphabetical=True)
