"""Labelled images that are read a batch at a time."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

VALUES_PER_READ = 4_000_000


class ImageSource(Protocol):
    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""

    def read(self, positions: np.ndarray) -> np.ndarray:
        """The images at these positions: float32, (N, C, H, W), in [0, 1]."""


@dataclass(frozen=True, eq=False)
class Split:
    source: ImageSource
    positions: np.ndarray
    """Where each image stands in the user's data."""
    labels: np.ndarray
    class_names: tuple[str, ...]

    @classmethod
    def whole(cls, source: ImageSource, labels: np.ndarray, class_names: tuple[str, ...] = ()) -> "Split":
        """Every image of a source. Classes without a name are called by their number."""
        return cls(source, np.arange(len(labels)), labels, padded_names(class_names, int(labels.max()) + 1))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "Split":
        part = replace(self, positions=self.positions[rows], labels=self.labels[rows])
        if "image_hashes" in vars(self):  # spare the part from reading its images again
            vars(part)["image_hashes"] = self.image_hashes[rows]
        return part

    def among(self, other: "Split") -> "Split":
        """The images that `other`, which is of the same data, has too."""
        return self[np.isin(self.positions, other.positions)]

    def rebased(self, rows: np.ndarray) -> "Split":
        """These rows as a data set of their own, whose positions count from 0."""
        return Split.whole(self[rows], self.labels[rows], self.class_names)

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.source.read(self.positions[positions])

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.source.shape

    def images(self) -> np.ndarray:
        return self.source.read(self.positions)

    def chunks(self, most: int = 1000, values: int = VALUES_PER_READ, multiple: int = 1) -> Iterator["Split"]:
        """Consecutive parts of near-equal size, each small enough to hold in memory several times over."""
        size = max(1, min(most, values // math.prod(self.shape)))
        count = min(len(self), multiple * math.ceil(len(self) / (size * multiple)))
        for rows in np.array_split(np.arange(len(self)), count):
            yield self[rows]

    @cached_property
    def image_hashes(self) -> np.ndarray:
        """64 bits for each image. Computing them reads, and so checks, every image."""
        digests = (hashlib.sha256(image.tobytes()).digest()[:8] for part in self.chunks() for image in part.images())
        return np.frombuffer(b"".join(digests), dtype=np.uint64)

    @property
    def fingerprint(self) -> str:
        """A hash of the pixels and labels, the same whatever file format held them."""
        return hashlib.sha256(
            repr(self.shape).encode() + self.image_hashes.tobytes() + self.labels.tobytes()
        ).hexdigest()

    def copies(self) -> dict[int, int]:
        """For each image that has the very pixels of an earlier one, that one; both by position."""
        _, first, group = np.unique(self.image_hashes, return_index=True, return_inverse=True)
        originals = self.positions[first[group]]
        is_copy = originals != self.positions
        return dict(zip(self.positions[is_copy].tolist(), originals[is_copy].tolist(), strict=True))

    def stratified(self, count: int | None, seed: int) -> "Split":
        """A seeded subset in which each class keeps its share; all of it if `count` is None."""
        if count is None or count >= len(self):
            return self
        return self[stratified_rows(self.labels, count, seed)]


@dataclass(frozen=True)
class Dataset:
    name: str
    test: Split
    train: Split | None = None
    notes: tuple[str, ...] = ()
    """What the reader decided, for the report."""
    labels_from_names: bool = False
    """The labels are the alphabetical order of class names, which only a guess ties to a model's outputs."""
    labels_from_numerals: bool = False
    """The labels were written as text, such as a folder called 10, which may be a model's name for another output."""
    is_sample: bool = False
    has_training_part: bool = False
    """Even if it was not read."""
    only_training: str | None = None
    """The name of the part in `test`, if the data calls it a training part and the user did not ask for it."""


def padded_names(names: tuple[str, ...], classes: int) -> tuple[str, ...]:
    return names + tuple(str(label) for label in range(len(names), classes))


def stratified_rows(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Sorted rows, taken at even intervals from the data shuffled within classes."""
    generator = np.random.default_rng(seed)
    class_order = generator.permutation(int(labels.max()) + 1)
    shuffled = generator.permutation(len(labels))
    by_class = shuffled[np.argsort(class_order[labels[shuffled]], kind="stable")]
    return np.sort(by_class[(2 * np.arange(count) + 1) * len(labels) // (2 * count)])
