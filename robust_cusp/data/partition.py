"""Training, validation and test images that never mix."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.split import Dataset, Split, stratified_rows
from robust_cusp.errors import InputError

HELD_OUT_PARTS = 12
"""One twelfth each for validation and test: the CUSP paper's 10:1:1."""
FEWEST_IMAGES = 24
PARTITION_SEED = 0
"""Fixed, so that a saved model's test images stay unseen whatever --seed a later run uses."""


@dataclass(frozen=True)
class Partition:
    train: Split
    validation: Split
    test: Split
    origin: dict[str, Any]
    """Saved with a model, so that a later run can tell which of its images the model has seen."""


def partition(dataset: Dataset, steps: Preprocessing | None = None) -> Partition:
    """A data set with no training part of its own gives up a twelfth for testing."""
    steps = steps or Preprocessing()
    if dataset.train and not steps.channels:
        steps = replace(steps, channels=max(dataset.train.shape[0], dataset.test.shape[0]))
    test = preprocessed(dataset.test, steps)[0]
    pool = preprocessed(dataset.train, steps)[0] if dataset.train else test
    if pool.shape != test.shape:
        raise InputError(
            f"The training images of {dataset.name} have shape {pool.shape}, but the test images {test.shape}. "
            "Give one size with --resize."
        )
    if len(pool) < FEWEST_IMAGES or len(np.unique(pool.labels)) < 2:
        raise InputError(
            f"Training needs at least {FEWEST_IMAGES} images of at least 2 classes; {dataset.name} has {len(pool)} "
            f"of {len(np.unique(pool.labels))}. Give more data, or a trained model with --model."
        )
    origin = {
        "pool_sha256": pool.fingerprint,
        "test_from_pool": dataset.train is None,
        "preprocessing": asdict(replace(steps, channels=None)),
    }
    held_out = len(pool) // HELD_OUT_PARTS
    if dataset.train is None:
        pool, test = hold_out(pool, held_out)
    train, validation = hold_out(_without_copies(pool, test), held_out)
    return Partition(_without_copies(train, validation), validation, test, origin)


def hold_out(split: Split, count: int) -> tuple[Split, Split]:
    """The rest, and `count` images set aside."""
    aside = np.zeros(len(split), dtype=bool)
    aside[stratified_rows(split.labels, min(count, len(split) - 1), PARTITION_SEED)] = True
    return split[~aside], split[aside]


def _without_copies(split: Split, held_out: Split) -> Split:
    kept = split[~np.isin(split.image_hashes, held_out.image_hashes)]
    if len(kept) < FEWEST_IMAGES // 2:
        raise InputError(
            "Nearly every training image is a copy of a validation or test image. Give separate training and test data."
        )
    return kept
