"""From the class names in users' folders and tables to the model's output numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from robust_cusp.data.limits import MAX_CLASSES
from robust_cusp.data.matching import OutputNames, plain_name
from robust_cusp.data.split import Dataset
from robust_cusp.errors import InputError

_NUMBER = re.compile(r"\+?\d{1,15}([.,]\d*)?([eE][+-]\d{1,2})?")
_ALPHABETICAL = "Class names in alphabetical order are the labels, unless the model has them as names."


@dataclass(frozen=True)
class ClassMap:
    label_of: dict[str, int]
    names: tuple[str, ...]
    note: str
    alphabetical: bool = False
    numerals: bool = False

    def labels(self, found: Iterable[str]) -> np.ndarray:
        return np.array([self.label_of[name] for name in found], dtype=np.int64)

    def marked(self, dataset: Dataset) -> Dataset:
        """With where its labels came from, since a model's own class names may yet give them other numbers."""
        return replace(dataset, labels_from_names=self.alphabetical, labels_from_numerals=self.numerals)


def class_number(text: str) -> int | None:
    """Also for 3.0, 3,0 and 3.00E+00, as spreadsheets and NumPy write whole numbers."""
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    return int(value) if value is not None and value.is_integer() else None


def places(names: Iterable[str], order: Sequence[str]) -> dict[str, int]:
    """For those of the names that are in `order`, spelt exactly so or else nearly."""
    exact, near = ({form(name): place for place, name in enumerate(order)} for form in (str, plain_name))
    return {name: exact.get(name, near[plain_name(name)]) for name in names if plain_name(name) in near}


def new_labels(own: tuple[str, ...], present: set[int], order: tuple[str, ...], origin: str) -> np.ndarray:
    """For each of the data's labels. If the user lists the data's own names, the list is a new order; if they list
    other names, it only renames."""
    listed = OutputNames(order)
    if all(listed.possible(own[label]) for label in present):
        renumbered = listed.renumbered({label: own[label] for label in present})
        return np.array([renumbered.get(label, 0) for label in range(len(own))])
    named = [own[label] for label in sorted(present)]
    found = places(named, order)
    if order and len(order) < len(own):
        raise InputError(f"{origin} has {len(own)} classes, but only {len(order)} are named. Name them all.")
    for name in (name for name, place in found.items() if own.index(name) != place):
        missing = next(name for name in named if name not in found)
        raise InputError(
            f"--classes puts {name!r} in another place than {origin} does, but lacks its class {missing!r}. Spell "
            "every class as the data does."
        )
    return np.arange(len(own))


def imagenet_labels(names: Sequence[str]) -> list[int] | None:
    """Their places among ImageNet's 1,000 classes, if all are WordNet identifiers of those, such as n01440764."""
    found = places(names, (Path(__file__).parent / "imagenet-wordnet-ids.txt").read_text(encoding="ascii").split())
    return [found[name] for name in names] if len(found) == len(names) else None


def map_classes(found: Iterable[str], order: tuple[str, ...], origin: str) -> ClassMap:
    """Labels follow `order` if there is one; else numbers stand for themselves and names go alphabetically.

    `found` may count how often each name is used."""
    uses = Counter(found)
    names = sorted(uses)
    position = OutputNames(order).matched(names)
    if len(position) == len(names):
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
        return ClassMap(
            numbers,
            order,
            "Numeric class names are the labels, unless the model has them as names.",
            numerals=not order,
        )
    if order:
        missing = next(name for name in names if name not in position)
        raise InputError(f"{origin} has the class {missing!r}, which is not among the model's classes or --classes.")
    if numbers:
        word = next(name for name in names if name not in numbers)
        raise InputError(
            f"{origin} has both numbered classes, such as {next(iter(numbers))!r}, and named ones, such as {word!r}. "
            "Remove the odd one, or list all classes in the order of the model's outputs with --classes."
        )
    usual = {plain_name(name): unicodedata.normalize("NFC", name) for name in sorted(names, key=uses.__getitem__)}
    order, note = tuple(sorted(usual.values())), _ALPHABETICAL
    if len(order) < len(names):
        note += " Names that differ only in case or Unicode form are one class."
    return ClassMap(places(names, order), order, note, alphabetical=True)
