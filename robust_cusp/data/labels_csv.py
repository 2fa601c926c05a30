"""Pictures that a table lists with their labels."""

import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from robust_cusp.data.classes import class_number, map_classes
from robust_cusp.data.folders import subfolders
from robust_cusp.data.limits import check_image_count
from robust_cusp.data.names import split_kind
from robust_cusp.data.options import DataOptions
from robust_cusp.data.parts import WHOLE, from_parts
from robust_cusp.data.pictures import SUFFIXES, PictureFiles
from robust_cusp.data.split import Dataset, Split
from robust_cusp.data.table import Row, read_rows
from robust_cusp.errors import InputError


def read_labels_csv(path: Path, options: DataOptions) -> Dataset:
    rows = read_rows(path, options)
    check_image_count(len(rows), str(path))
    parts: dict[str, list[Row]] = defaultdict(list)
    for row in _with_parts_of_folders(path, rows) if rows[0].part == WHOLE else rows:
        parts[row.part].append(row)
    labelled = [part for part, own in parts.items() if any(row.label for row in own)] or list(parts)
    for row in (row for part in labelled for row in parts[part] if not row.file or not row.label):
        raise InputError(
            f"Line {row.line} of {path} has no {'label' if row.file else 'file'}. Fill it in or delete it."
        )

    # Numbers with names beside them are read as an array's are: --classes can then put the names in another order.
    numbered = {class_number(row.label): row.name for row in rows if row.name}
    spellings = Counter(row.label for row in rows if row.label)
    has_names = bool(numbered) and None not in numbered and not set(spellings) <= set(options.classes)
    classes = map_classes(spellings, () if has_names else options.classes, str(path))
    names = classes.names
    if has_names:
        names = tuple(numbered.get(label, str(label)) for label in range(max(classes.label_of.values()) + 1))

    def read(part: str) -> Split:
        source = PictureFiles.checked(_files(path, parts[part]), options.bit_depth)
        return Split.whole(source, classes.labels(row.label for row in parts[part]), names)

    name = f"{path.resolve().parent.name}/{path.name}"
    dataset = from_parts(name, labelled, read, options, [part for part in parts if part not in labelled])
    dataset = replace(dataset, notes=(*dataset.notes, classes.note))
    return dataset if has_names and classes.numerals else classes.marked(dataset)


def _with_parts_of_folders(table: Path, rows: list[Row]) -> list[Row]:
    """Where the pictures lie in `train` and `test` folders. A table that is itself called so has been chosen."""
    kinds = {split_kind(folder.name) for folder in subfolders(table.parent)}
    if split_kind(table.stem) or not kinds & {"test", "validation"}:
        return rows
    above = _Finder().folder_of(table, rows[0]).relative_to(table.parent).parts
    steps = ([*above, *row.file.replace("\\", "/").split("/")[:-1]] for row in rows)
    parts = [next(filter(split_kind, folders), WHOLE) for folders in steps]
    return rows if WHOLE in parts else [replace(row, part=part) for row, part in zip(rows, parts, strict=True)]


class _Finder:
    """Finds pictures by name or stem, in either Unicode form."""

    def __init__(self) -> None:
        self.listings: dict[Path, dict[str, list[Path]]] = {}

    def matches(self, folder: Path, row: Row) -> list[Path]:
        if (file := folder / row.file.replace("\\", "/")).is_file():
            return [file]
        if file.parent not in self.listings:
            listing = self.listings[file.parent] = defaultdict(list)
            for other in sorted(file.parent.iterdir()) if file.parent.is_dir() else ():
                for key in (other.name, other.stem) if other.suffix.lower() in SUFFIXES else ():
                    listing[unicodedata.normalize("NFC", key)].append(other)
        return self.listings[file.parent][unicodedata.normalize("NFC", file.name)]

    def folder_of(self, table: Path, row: Row) -> Path:
        """The table's own, or one near it. `train/0.png` and `test/0.png` often both exist."""
        if self.matches(table.parent, row):
            return table.parent
        near = (inner for child in subfolders(table.parent) for inner in (child, *subfolders(child)))
        folders, kind = [inner for inner in near if self.matches(inner, row)], split_kind(row.part or table.stem)
        fitting = [folder for folder in folders if split_kind(str(folder.relative_to(table.parent))) == kind]
        if len(folders := fitting or folders) > 1:
            raise InputError(
                f"Line {row.line} of {table} lists {row.file!r}, which is in both {folders[0]} and {folders[1]}. "
                "Write the folder into the CSV, or move the CSV into it."
            )
        return folders[0] if folders else table.parent


def _files(table: Path, rows: list[Row]) -> list[Path]:
    finder = _Finder()
    folder = finder.folder_of(table, rows[0])
    listed: dict[Path, Row] = {}
    for row in rows:
        where = f"Line {row.line} of {table} lists {row.file!r}"
        if not (found := finder.matches(folder, row)):
            raise InputError(f"{where}, which does not exist in {folder}. Paths start from the CSV's folder.")
        if len(found) > 1:
            raise InputError(f"{where}, which could be {found[0].name} or {found[1].name}. Give the extension.")
        if found[0] in listed:
            raise InputError(
                f"Lines {listed[found[0]].line} and {row.line} of {table} both list {row.file!r}. Delete one."
            )
        listed[found[0]] = row
    return list(listed)
