"""The class that `--target` names, and the images that can be turned into it."""

from difflib import get_close_matches

import numpy as np

from robust_cusp.data.matching import OutputNames
from robust_cusp.data.split import Split
from robust_cusp.errors import InputError, unknown_name


def target_class(typed: str, names: tuple[str, ...]) -> int:
    """A name goes before a number."""
    found = OutputNames(names).meant(typed)
    if len(found) > 1:
        raise InputError(f"--target {typed} names the classes {', '.join(map(str, found))}. Give one of those numbers.")
    if not found and typed.strip().isdecimal():
        if int(typed) >= len(names):
            raise InputError(
                f"--target {typed} is no class of the model, whose numbers run from 0 to {len(names) - 1}."
            )
        return int(typed)
    if not found:
        raise unknown_name("target", typed, names if len(names) <= 40 else get_close_matches(typed, names, 8, 0.3))
    return found[0]


def of_other_classes(split: Split, target: int) -> np.ndarray:
    if (split.labels == target).all():
        raise InputError(f"Every image is of the target class, {split.class_names[target]}. Give others, or another.")
    return split.labels != target
