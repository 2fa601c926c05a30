"""What `--data` means."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from robust_cusp.data.array_files import read_npy, read_npz
from robust_cusp.data.classes import new_labels
from robust_cusp.data.folders import holds_pictures, read_class_folders, subfolders, unwrapped, visible
from robust_cusp.data.idx import idx_files, read_idx_folder
from robust_cusp.data.labels_csv import read_labels_csv
from robust_cusp.data.named import NAMED, embedded_sample, read_named
from robust_cusp.data.names import paired_names, split_kind
from robust_cusp.data.options import DataOptions
from robust_cusp.data.parquet import parquet_files, read_parquet
from robust_cusp.data.parts import from_parts
from robust_cusp.data.pictures import PictureFiles
from robust_cusp.data.split import Dataset, Split, padded_names
from robust_cusp.data.zipped import Unpacked
from robust_cusp.errors import InputError, unknown_name


def load_dataset(spec: str | None, classes: tuple[str, ...] = (), **given: object) -> Dataset:
    """`given` are the other `DataOptions`. Both splits come back with one list of class names."""
    options = DataOptions(classes, **given)  # type: ignore[arg-type]
    dataset = _chosen(embedded_sample(), options) if spec is None else _read(spec, options)
    own_names = max((split.class_names for split in (dataset.test, dataset.train) if split), key=len)
    present = {int(label) for split in (dataset.test, dataset.train) if split for label in set(split.labels)}
    label_of = new_labels(own_names, present, classes, dataset.name)
    names = classes or padded_names(own_names, len(own_names))
    return _with_splits(dataset, lambda split: replace(split, labels=label_of[split.labels], class_names=names))


def _with_splits(dataset: Dataset, change: Callable[[Split], Split]) -> Dataset:
    return replace(dataset, test=change(dataset.test), train=dataset.train and change(dataset.train))


def _chosen(dataset: Dataset, options: DataOptions) -> Dataset:
    """For data that comes as test and training images already."""
    if not options.split:
        return dataset
    parts = {"test": dataset.test} | ({"train": dataset.train} if dataset.train else {})
    return replace(from_parts(dataset.name, parts, parts.__getitem__, options), is_sample=dataset.is_sample)


def _read_zip(path: Path, options: DataOptions) -> Dataset:
    unpacked = Unpacked(path, options.encoding)

    def owning(split: Split) -> Split:
        source = split.source
        return replace(split, source=replace(source, owner=unpacked)) if isinstance(source, PictureFiles) else split

    return replace(_with_splits(_read_folder(unpacked.folder, options), owning), name=path.name)


def _read_folder(folder: Path, options: DataOptions) -> Dataset:
    only = subfolders(folder) if len(visible(folder)) == 1 else []
    has_pictures = holds_pictures(folder)  # then arrays and tables beside them are side files
    for place in (folder, unwrapped(folder), *only):
        if idx_files(place):
            return read_idx_folder(place, folder.resolve().name, options)
        if table := next((file for file in place.iterdir() if file.name.lower() == "labels.csv"), None):
            return read_labels_csv(table, options)
        if not has_pictures and paired_names(file.stem for file in place.glob("*.npy")):
            return read_npy(place, options)
    return (read_parquet if not has_pictures and parquet_files(folder) else read_class_folders)(folder, options)


_READERS = {
    ".npz": read_npz,
    ".npy": read_npy,
    ".csv": read_labels_csv,
    ".tsv": read_labels_csv,
    ".parquet": read_parquet,
    ".zip": _read_zip,
}


def _read(spec: str, options: DataOptions) -> Dataset:
    path = Path(spec).expanduser()
    pair = {part: Path(f"{path}-{part}.npz") for part in ("test", "train")}
    if all(file.is_file() for file in pair.values()):
        whole = replace(options, split=None)
        return from_parts(path.name, pair, lambda part: read_npz(pair[part], whole).test, options)
    if path.exists():
        reader = _read_folder if path.is_dir() else _READERS.get(path.suffix.lower())
        if reader is None:
            raise InputError(f"{path} is in no format that is read here. Give a folder, or {', '.join(_READERS)}.")
        dataset = reader(path, options)
        if split_kind(path.resolve().stem) == "train" and dataset.train is None:
            return replace(dataset, notes=(*dataset.notes, f"By its name, {path.name} holds training images."))
        return dataset
    if spec.lower() in NAMED:
        return _chosen(read_named(spec.lower()), options)
    if any(file.exists() for file in pair.values()):
        present, absent = sorted(pair.values(), key=lambda file: not file.exists())
        raise InputError(f"{present} is there, but {absent} is not. Add it, or give --data {present}.")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"The data {spec!r} does not exist. Check the path, which starts from the current folder.")
    raise unknown_name("data set or path", spec, NAMED)
