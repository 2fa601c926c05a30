"""Flipped labels and corrupted images."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from robust_cusp.data.split import Split
from robust_cusp.errors import InputError, unknown_name

LOOK_ALIKES = (
    (("T-shirt/top", "Shirt"), ("Pullover", "Coat"), ("Sneaker", "Ankle boot")),
    (("cat", "dog"), ("automobile", "truck"), ("deer", "horse")),
    (("boy", "man"), ("leopard", "tiger"), ("oak_tree", "maple_tree")),
    (("large_carnivores", "medium_mammals"), ("vehicles_1", "vehicles_2"), ("aquatic_mammals", "fish")),
    (("1", "7"), ("4", "9"), ("3", "8")),
)
CORRUPTIONS = {
    "noise": np.linspace(0, 0.6, 7),  # standard deviation
    "erasure": np.linspace(0, 0.6, 7),  # share of the patches
    "rotation": np.linspace(0, 180, 7),  # degrees
}
_PATCHES_ACROSS = 7


def class_pairs(names: tuple[str, ...], given: tuple[tuple[str, str], ...] = ()) -> list[tuple[int, int]]:
    """(from, to) labels, given by name or number, or else the look-alikes of a known data set."""
    known_pairs = next(
        (known for known in LOOK_ALIKES if {name for pair in known for name in pair} <= set(names)), None
    )
    if not (pairs := given or known_pairs):
        raise InputError("No look-alike classes are known for this data. Name some with --pairs, such as 0:1,2:3.")
    label_of = {str(label): label for label in range(len(names))} | {name: label for label, name in enumerate(names)}
    for name in {name for pair in pairs for name in pair} - label_of.keys():
        raise unknown_name("class", name, names)
    labels = [(label_of[source], label_of[target]) for source, target in pairs]
    if len(dict(labels)) < len(labels) or any(source == target for source, target in labels):
        raise InputError("In --pairs each class can be flipped to one other class only. Remove the repeated one.")
    return labels


def flip_labels(split: Split, pairs: list[tuple[int, int]], rate: float, seed: int) -> Split:
    """Relabel that share of each pair's first class. With one seed, a higher rate flips a superset of the images."""
    generator, labels = np.random.default_rng(seed), split.labels.copy()
    for source, target in pairs:
        rows = generator.permutation(np.flatnonzero(split.labels == source))
        labels[rows[: round(rate * len(rows))]] = target
    return replace(split, labels=labels)


def flip_elsewhere(split: Split, pairs: list[tuple[int, int]], rate: float, seed: int) -> Split | None:
    """A control for `flip_labels`: about as many flips, from each of the other classes to the next. None if the pairs
    leave too few images for that."""
    others = sorted(set(split.labels.tolist()) - {label for pair in pairs for label in pair})
    as_many = rate * np.isin(split.labels, list(dict(pairs))).sum() / max(1, np.isin(split.labels, others).sum())
    # Far past a half, the wrong label would be the likelier one, and the model sure again.
    if not others or as_many > max(rate, 0.6) + 0.01:
        return None
    targets = [*others[1:], others[0]] if len(others) > 1 else [pairs[0][1]]
    return flip_labels(split, list(zip(others, targets, strict=True)), min(as_many, max(rate, 0.5)), seed)


def keep_classes(split: Split, classes: np.ndarray) -> Split:
    """Only these classes, which must be sorted, numbered from 0."""
    kept = split[np.isin(split.labels, classes)]
    return replace(
        kept,
        labels=np.searchsorted(classes, kept.labels),
        class_names=tuple(split.class_names[label] for label in classes),
    )


def corrupt(images: np.ndarray, kind: str, level: float, seed: int) -> np.ndarray:
    """With one seed, each level deepens the damage of the level before."""
    generator = np.random.default_rng(seed)
    if kind == "noise":
        return (images + level * generator.normal(size=images.shape)).clip(0, 1).astype(np.float32)
    if kind == "rotation":
        return ndimage.rotate(images, level, axes=(2, 3), reshape=False, order=1).clip(0, 1)
    order = (
        generator.random((len(images), _PATCHES_ACROSS**2))
        .argsort(axis=1)
        .reshape(-1, 1, _PATCHES_ACROSS, _PATCHES_ACROSS)
    )
    rows, columns = (np.arange(side) * _PATCHES_ACROSS // side for side in images.shape[2:])
    return images * (order[:, :, rows[:, None], columns] >= round(level * _PATCHES_ACROSS**2))
