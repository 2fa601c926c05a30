"""The output of the model that each of the data's labels means, where names can tell."""

import numpy as np

from robust_cusp.data.classes import class_number, imagenet_labels
from robust_cusp.data.matching import OutputNames
from robust_cusp.data.split import Dataset
from robust_cusp.errors import InputError

_IMAGENET_CLASSES = 1000


def outputs_of_labels(dataset: Dataset, own: tuple[str, ...], outputs: int) -> dict[int, int] | None:
    """`own` are the model's names, one for each output or none. None if the labels stand as they are."""
    names = dataset.test.class_names
    if dataset.labels_from_names:
        return _by_name(names, own, outputs)
    present = np.unique(np.concatenate([split.labels for split in (dataset.test, dataset.train) if split])).tolist()
    if dataset.labels_from_numerals:
        numerals = ["" if (number := class_number(name)) is None else str(number) for name in own]
        # Numbers that the model does not all have as names are the numbers of its outputs.
        are_names = set(map(str, present)) <= set(numerals)
        found = OutputNames(numerals).renumbered({label: str(label) for label in present}) if are_names else None
    elif any(names[label] != str(label) for label in present):
        found = OutputNames(own).renumbered({label: names[label] for label in present})
    else:
        return None
    return found if found and any(label != output for label, output in found.items()) else None


def _by_name(names: tuple[str, ...], own: tuple[str, ...], outputs: int) -> dict[int, int] | None:
    """`names` are in alphabetical order. Those that the model lacks take the outputs that are left, in that order."""
    found = OutputNames(own).matched(names)
    if not found:
        return _by_wordnet_id(names, own, outputs)
    unknown = [name for name in names if name not in found]
    left = sorted(set(range(outputs)) - set(found.values()))
    if len(set(found.values())) < len(found):
        shared = [name for name in found if list(found.values()).count(found[name]) > 1]
        raise InputError(
            f"The data's class {shared[0]!r} and another both match the model's {own[found[shared[0]]]!r}. Name the "
            "classes as the model does, or list them in the order of its outputs with --classes."
        )
    # Several are paired only with outputs that have no names, or where all else is in alphabetical order too.
    are_unnamed = all(own[output] == str(output) for output in left)
    is_alphabetical = [name.casefold() for name in own] == sorted(name.casefold() for name in own) and all(
        names.index(name) == output for name, output in found.items()
    )
    if unknown and (len(unknown) != len(left) or not (len(left) == 1 or are_unnamed or is_alphabetical)):
        raise InputError(
            f"The model has no class called {unknown[0]!r}, though it has {next(iter(found))!r}. Name the classes as "
            "the model does, or list them in the order of its outputs with --classes."
        )
    found |= dict(zip(unknown, left, strict=False))
    return {label: found[name] for label, name in enumerate(names)}


def _by_wordnet_id(names: tuple[str, ...], own: tuple[str, ...], outputs: int) -> dict[int, int] | None:
    if outputs not in (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1) or not (numbers := imagenet_labels(names)):
        return None
    # Networks from TensorFlow have an output for the background before ImageNet's first class, the tench.
    first = 0 if 0 in OutputNames(own).possible("tench") else outputs - _IMAGENET_CLASSES
    return {label: first + number for label, number in enumerate(numbers)}
