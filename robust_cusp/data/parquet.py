"""Parquet files as Hugging Face writes them: a column of encoded pictures, and one of labels."""

import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from robust_cusp.data.classes import map_classes
from robust_cusp.data.limits import MAX_ARRAY_BYTES, MAX_RESIDENT_BYTES, check_bytes, check_image_count
from robust_cusp.data.names import IMAGE_WORDS, first_named, split_kind
from robust_cusp.data.options import DataOptions
from robust_cusp.data.parts import WHOLE, from_parts, parts_in
from robust_cusp.data.pictures import PictureFiles
from robust_cusp.data.scratch import ScratchFile
from robust_cusp.data.split import Dataset, Split
from robust_cusp.data.table import LABEL_COLUMNS
from robust_cusp.errors import InputError, first_line

_ROWS_AT_A_TIME = 16
_UNLABELLED = {"-1", ""}
_SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d+)[-_]of[-_](?P<total>\d+).*")


@dataclass(frozen=True, slots=True)
class _Cell:
    """One encoded picture, copied out so that it can be read alone."""

    spool: ScratchFile
    start: int
    length: int
    file: Path
    row: int

    def __str__(self) -> str:
        return f"Row {self.row} of {self.file}"

    def open(self, mode: Any) -> IO[bytes]:
        self.spool.file.seek(self.start)
        return io.BytesIO(self.spool.file.read(self.length))


def parquet_files(folder: Path) -> list[Path]:
    return sorted(file for depth in ("", "[!.]*/", "[!.]*/[!.]*/") for file in folder.glob(f"{depth}[!.]*.parquet"))


def read_parquet(path: Path, options: DataOptions) -> Dataset:
    parts: dict[str, list[Path]] = defaultdict(list)
    for file in parquet_files(path) if path.is_dir() else [path]:
        parts[_part_of(file, path)].append(file)
    try:
        return _read(path, parts, options)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({first_line(error)}). Copy it again.") from error


def _part_of(file: Path, top: Path) -> str:
    """`data/test-00000-of-00002.parquet` and `test/0000.parquet` are both of the part "test"."""
    if file == top:
        return WHOLE
    steps = [*file.relative_to(top).parts[:-1], re.sub(r"[-_.]?\d+(-of-\d+.*)?$", "", file.stem)]
    steps = [step for step in steps if step not in ("", "data")]
    return "/".join(steps) if any(map(split_kind, steps)) else "/".join(steps[:-1])


def _read(path: Path, parts: dict[str, list[Path]], options: DataOptions) -> Dataset:
    schema = parquet.read_schema(next(iter(parts.values()))[0])
    image, label = _columns(schema, path, options)
    labels = {}
    for part, files in parts.items():
        check_image_count(sum(parquet.read_metadata(file).num_rows for file in files), str(files[0]))
        labels[part] = ["" if value is None else str(value) for file in files for value in _column(file, label)]
    rows: dict[str, Sequence[int]] = {part: range(len(labels[part])) for part in parts}
    title = first_named(schema.names, ("split", "partition", "set", "subset"))
    if (
        title
        and list(parts) == [WHOLE]
        and (cells := parts_in(title, [str(cell) for file in parts[WHOLE] for cell in _column(file, title)]))
    ):
        rows = {part: [row for row, cell in enumerate(cells) if cell == part] for part in dict.fromkeys(cells)}
        parts, labels = (
            dict.fromkeys(rows, parts[WHOLE]),
            {part: [labels[WHOLE][row] for row in rows[part]] for part in rows},
        )
    labelled = [part for part in parts if not set(labels[part]) <= _UNLABELLED]
    for part in (part for part in labelled if set(labels[part]) & _UNLABELLED):
        raise InputError(f"Some rows of {parts[part][0]} have no label. Remove them.")
    names = _stored_names(schema, label)
    spellings = Counter(value for part in labelled for value in labels[part])
    classes = map_classes(spellings or ["0"], () if names else options.classes, str(path))

    def read(part: str) -> Split:
        if path.is_dir():
            _require_all_shards(parts[part])
        pictures = _spooled(parts[part], image)
        source = PictureFiles.checked([pictures[row] for row in rows[part]], options.bit_depth)
        return Split.whole(source, classes.labels(labels[part]), names or classes.names)

    dataset = from_parts(path.resolve().name, labelled, read, options, [part for part in parts if part not in labelled])
    are_output_numbers = classes.numerals and (names or pa.types.is_primitive(schema.field(label).type))
    return dataset if are_output_numbers else classes.marked(dataset)


def _require_all_shards(files: list[Path]) -> None:
    """Shards are often sorted by class, so some of them are no fair sample of a set."""
    sets: dict[tuple[Path, str, int], dict[int, Path]] = defaultdict(dict)
    for file in files:
        if shard := _SHARD.fullmatch(file.stem):
            sets[file.parent, shard["stem"], int(shard["total"])][int(shard["number"])] = file
    for (folder, _, total), found in sets.items():
        if len(found) < total:
            first = min(found.values())
            raise InputError(
                f"{folder} holds only {len(found)} of the {total} shards that {first.name} belongs to. Get the others, "
                f"or use that one alone with --data {first}."
            )


def _columns(schema: pa.Schema, path: Path, options: DataOptions) -> tuple[str, str]:
    def holds_pictures(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    pictures = [column.name for column in schema if holds_pictures(column.type)]
    image = pictures[0] if len(pictures) == 1 else first_named(pictures, IMAGE_WORDS)
    if image is None:
        raise InputError(f"{path} has the columns {schema.names[:8]}, but needs one called image, of encoded pictures.")
    label = options.label_column or first_named(schema.names, LABEL_COLUMNS)
    if label is None or label not in schema.names:
        raise InputError(f"{path} has the columns {schema.names[:8]}. Name that of the labels with --label-column.")
    if pa.types.is_nested(schema.field(label).type):
        raise InputError(f"The column {label} of {path} holds lists. Give one class for each image.")
    return image, label


def _stored_names(schema: pa.Schema, label: str) -> tuple[str, ...]:
    try:
        return tuple(map(str, json.loads(schema.metadata[b"huggingface"])["info"]["features"][label]["names"]))
    except (TypeError, KeyError, ValueError):  # written by another tool, or not a ClassLabel
        return ()


def _column(file: Path, name: str) -> Any:
    with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
        check_bytes(
            max((group.total_byte_size for group in groups), default=0), MAX_RESIDENT_BYTES, f"A part of {file}"
        )
        for batch in table.iter_batches(_ROWS_AT_A_TIME, columns=[name]):
            yield from batch.column(0).to_pylist()


def _spooled(files: list[Path], image: str) -> list[_Cell]:
    spool, cells, start = ScratchFile(), [], 0
    for file in files:
        for row, value in enumerate(_column(file, image)):
            if not (content := value["bytes"] if isinstance(value, dict) else value):
                raise InputError(f"Row {row} of {file} holds no picture, at most its path. Save it with them embedded.")
            check_bytes(start + len(content), MAX_ARRAY_BYTES, str(file))
            cells.append(_Cell(spool, start, spool.write(content), file, row))
            start += len(content)
    return cells
