"""A table of picture files and their labels, as a spreadsheet saves it."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from robust_cusp.data.classes import map_classes
from robust_cusp.data.limits import MAX_CSV_BYTES, check_bytes, check_image_count
from robust_cusp.data.pictures import PictureFiles
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError, first_line

_FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagepath", "imagename")
_LABEL_COLUMNS = ("label", "labels", "classid", "class", "target", "category")
_NAME_COLUMNS = ("name", "classname", "labelname")
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class _Row:
    line: int
    file: str
    label: str
    name: str


def read_labels_csv(path: Path, order: tuple[str, ...]) -> Dataset:
    check_bytes(path.stat().st_size, MAX_CSV_BYTES, str(path))
    try:
        rows = _rows(path.read_text(encoding="utf-8-sig"), path)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Save it as 'CSV UTF-8'.") from error
    check_image_count(len(rows), str(path))

    listed: dict[Path, _Row] = {}
    for row in rows:
        if not row.file or not row.label:
            raise InputError(
                f"Line {row.line} of {path} has no {'label' if row.file else 'file'}. Fill it in or delete it."
            )
        file = path.parent / row.file.replace("\\", "/")
        if not file.is_file():
            raise InputError(
                f"Line {row.line} of {path} lists {row.file!r}, which does not exist. Paths start from the CSV's "
                "folder."
            )
        if file in listed:
            raise InputError(f"Lines {listed[file].line} and {row.line} of {path} both list {row.file!r}. Delete one.")
        listed[file] = row

    classes = map_classes((row.label for row in rows), order, str(path))
    labels = classes.labels(row.label for row in rows)
    given = {int(label): row.name for label, row in zip(labels, rows, strict=True) if row.name}
    names = classes.names or tuple(given.get(label, str(label)) for label in range(labels.max() + 1))
    split = Split.whole(PictureFiles.checked(list(listed)), labels, names)
    name = f"{path.resolve().parent.name}/{path.name}"
    return Dataset(name, split, notes=(classes.note,), labels_from_names=classes.alphabetical)


def _rows(text: str, path: Path) -> list[_Row]:
    """The rows under the header. The delimiter is the one that splits some early line into the columns we need."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            header = ["".join(filter(str.isalnum, cell.lower())) for cell in cells]
            file, label, name = (
                next((header.index(title) for title in titles if title in header), None)
                for titles in (_FILE_COLUMNS, _LABEL_COLUMNS, _NAME_COLUMNS)
            )
            if file is not None and label is not None:
                if header.count(header[file]) > 1 or header.count(header[label]) > 1:
                    raise InputError(f"{path} has two columns for the file or the label. Rename or delete one.")
                rows = (
                    _Row(reader.line_num, *(_cell(row, column) for column in (file, label, name))) for row in reader
                )
                return [row for row in rows if row.file or row.label]
            if reader.line_num > _LINES_ABOVE_HEADER:
                break
    raise InputError(f"{path} has no header row with the columns file and label. Add one, such as 'file,label'.")


def _cell(row: list[str], column: int | None) -> str:
    return row[column].strip() if column is not None and column < len(row) else ""
