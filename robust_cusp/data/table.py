"""The rows of a labels CSV, as a spreadsheet saves it."""

import csv
import io
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from robust_cusp.data.classes import class_number
from robust_cusp.data.limits import MAX_CSV_BYTES, check_bytes
from robust_cusp.data.matching import plain_name
from robust_cusp.data.names import first_named
from robust_cusp.data.options import DataOptions
from robust_cusp.data.parts import WHOLE, parts_in
from robust_cusp.errors import InputError, first_line
from robust_cusp.runtime.storage import read_text

_FILE_COLUMNS = (
    "file", "filename", "filepath", "path", "image", "imagepath", "imagename", "files", "filenames", "filepaths",
    "paths", "images", "imagefile", "imagefilename", "img", "imgpath", "imgname", "imgfile", "fname", "picture",
    "photo", "imageid", "imgid", "fileid", "idcode", "id", "name",
)  # fmt: skip
LABEL_COLUMNS = (
    "label", "labels", "classid", "class", "target", "category", "labelid", "classindex", "categoryid", "y",
    "classname", "labelname",
)  # fmt: skip
_NAME_COLUMNS = ("classname", "labelname", "categoryname", "name")
# What true and false stand for.
_FLAG_COLUMNS = {
    **dict.fromkeys(["isvalid", "isval"], ("validation", "train")),
    **dict.fromkeys(["istest", "test"], ("test", "train")),
    **dict.fromkeys(["istrain", "train", "istraining", "istrainingimage", "istrainingimg"], ("train", "test")),
}
_TRUTHS = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "0.0", "false", "f", "no", "n"], False),
}
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Row:
    line: int
    file: str
    label: str
    name: str
    part: str


def read_rows(path: Path, options: DataOptions) -> list[Row]:
    """The delimiter is the one that splits some early line into the columns we need."""
    check_bytes(path.stat().st_size, MAX_CSV_BYTES, str(path))
    text, widest = read_text(path, options.encoding), list[str]()
    labels = LABEL_COLUMNS
    if options.label_column:
        labels = ("".join(filter(str.isalnum, options.label_column.lower())),)  # type: ignore[assignment]
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for header in reader:
                file, label = first_named(header, _FILE_COLUMNS), first_named(header, labels)
                if file and label:
                    lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
                    return _rows(path, header, file, label, lines)
                widest = max(widest, header, key=len)
                if reader.line_num > _LINES_ABOVE_HEADER:
                    break
    except csv.Error as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Check its quotation marks.") from error
    raise InputError(
        f"{path} has no header row with the columns file and {options.label_column or 'label'}; its widest early line "
        f"starts {widest[:6]}. Add one, such as 'file,label', or name the labels' column with --label-column."
    )


def _parts(path: Path, title: str, cells: list[str]) -> list[str] | None:
    if flag := next((meaning for key, meaning in _FLAG_COLUMNS.items() if first_named([title], [key])), None):
        for cell in (cell for cell in cells if cell.lower() not in _TRUTHS):
            raise InputError(f"The column {title} of {path} holds {cell!r}. Give true or false, or rename the column.")
        return [flag[not _TRUTHS[cell.lower()]] for cell in cells]
    return parts_in(title, cells)


def _rows(path: Path, header: list[str], file: str, label: str, lines: list[tuple[int, list[str]]]) -> list[Row]:
    for title in (file, label):
        if sum(other.strip().lower() == title.strip().lower() for other in header) > 1:
            raise InputError(f"{path} has two columns for the file or the label. Rename or delete one.")

    def column(title: str | None) -> list[str]:
        place = header.index(title) if title else len(header)
        return [cells[place].strip() if title and place < len(cells) else "" for _, cells in lines]

    others = [title for title in header if title not in (file, label)]
    labels, parts = column(label), [WHOLE] * len(lines)
    for title in others:
        parts = _parts(path, title, column(title)) or parts
    names = column(None)
    for title in filter(None, (first_named(others, [word]) for word in reversed((*_NAME_COLUMNS, *LABEL_COLUMNS)))):
        pairs = {
            (class_number(label), plain_name(name))
            for label, name in zip(labels, column(title), strict=True)
            if label and name
        }
        classes, spellings = len(dict(pairs)), len({name for _, name in pairs})
        is_for_names = first_named([title], _NAME_COLUMNS) is not None
        if None in dict(pairs):  # the labels are names themselves
            break
        if len(pairs) == classes and (is_for_names or spellings == classes):
            names = column(title) if any(class_number(name) is None for _, name in pairs) else names
        elif is_for_names and spellings < min(len(lines), 2 * classes):  # with more, it names each picture
            number, count = Counter(number for number, _ in pairs).most_common(1)[0]
            raise InputError(
                f"The column {title} of {path} gives the label {number} {count} different names. Keep one."
            )
    rows = map(Row, (line for line, _ in lines), column(file), labels, names, parts)
    return [row for row in rows if row.file or row.label]
