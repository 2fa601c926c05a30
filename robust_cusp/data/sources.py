"""What `--data` means."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from robust_cusp.data.folders import read_class_folders
from robust_cusp.data.idx import idx_files, read_idx_folder
from robust_cusp.data.labels_csv import read_labels_csv
from robust_cusp.data.named import NAMED, embedded_sample, read_named
from robust_cusp.data.npz import read_npz
from robust_cusp.data.split import Dataset, padded_names
from robust_cusp.errors import InputError, unknown_name


def load_dataset(spec: str | None, classes: tuple[str, ...] = (), layout: str | None = None) -> Dataset:
    """`classes` names the model's outputs in order. Both splits come back with one list of class names."""
    dataset = embedded_sample() if spec is None else _read(spec, classes, layout)
    own_names = max((split.class_names for split in (dataset.test, dataset.train) if split), key=len)
    if classes and len(classes) < len(own_names):
        raise InputError(
            f"{dataset.name} has {len(own_names)} classes, but only {len(classes)} are named. Name them all."
        )
    names = padded_names(classes or own_names, len(own_names))
    # If the data names its classes and the user lists those very names, the list is a new order, not new names.
    reordered = set(own_names) <= set(classes)
    label_of = np.array([classes.index(name) if reordered else label for label, name in enumerate(own_names)])
    train = dataset.train and replace(dataset.train, labels=label_of[dataset.train.labels], class_names=names)
    return replace(
        dataset, test=replace(dataset.test, labels=label_of[dataset.test.labels], class_names=names), train=train
    )


def _read(spec: str, classes: tuple[str, ...], layout: str | None) -> Dataset:
    path = Path(spec).expanduser()
    pair = [Path(f"{path}-{part}.npz") for part in ("test", "train")]
    if pair[0].is_file() and pair[1].is_file():
        return Dataset(path.name, read_npz(pair[0], layout), read_npz(pair[1], layout))
    if path.is_dir():
        if idx_files(path):
            return read_idx_folder(path, path.resolve().name)
        table = next((file for file in path.iterdir() if file.name.lower() == "labels.csv"), None)
        return read_labels_csv(table, classes) if table else read_class_folders(path, classes)
    if path.is_file():
        if path.suffix.lower() == ".npz":
            return Dataset(path.name, read_npz(path, layout))
        if path.suffix.lower() in (".csv", ".tsv"):
            return read_labels_csv(path, classes)
        raise InputError(f"{path} is not an .npz or a .csv. Give one of those, or a folder of IDX files or classes.")
    if spec.lower() in NAMED:
        return read_named(spec.lower())
    if any(file.exists() for file in pair):
        present, absent = sorted(pair, key=lambda file: not file.exists())
        raise InputError(f"{present} is there, but {absent} is not. Add it, or give --data {present}.")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"The data {spec!r} does not exist. Check the path, which starts from the current folder.")
    raise unknown_name("data set or path", spec, NAMED)
