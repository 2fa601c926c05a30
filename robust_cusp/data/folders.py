"""One folder of pictures for each class, with or without folders for the splits above them."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from robust_cusp.data.classes import class_number, map_classes
from robust_cusp.data.limits import check_image_count
from robust_cusp.data.matching import plain_name
from robust_cusp.data.names import split_kind
from robust_cusp.data.options import DataOptions
from robust_cusp.data.parts import WHOLE, from_parts
from robust_cusp.data.pictures import FORMAT_NAMES, SUFFIXES, PictureFiles
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_ANNOTATIONS = {".txt", ".xml", ".json", ".csv", ".md", ".yaml", ".yml", ".xmp", ".aae", ".identifier"}
_OTHER_FORMATS = {".dcm": "DICOM", ".dicom": "DICOM", ".heic": "HEIC", ".heif": "HEIC", ".nii": "NIfTI"}
_DEEPEST_WRAPPER = 8


def read_class_folders(folder: Path, options: DataOptions) -> Dataset:
    name, top = folder.resolve().name, unwrapped(folder, options.classes)
    roots = (
        {root.name: unwrapped(root, options.classes) for root in subfolders(top)}
        if _holds_splits(top, options.classes)
        else {WHOLE: top}
    )
    training = [root for part, root in roots.items() if split_kind(part) == "train" and len(subfolders(root)) > 1]
    known = {plain_name(child.name) for root in training for child in subfolders(root)}
    labelled = {part: root for part, root in roots.items() if _has_classes(root, known, options.classes)}
    if not labelled:
        tables = sorted(top.glob("*.csv"))
        raise InputError(
            f"{folder} has no class folders, IDX files, arrays or labels.csv. Put the pictures in one folder for each "
            "class, or list them in a CSV with the columns file and label."
            + (f" If {tables[0].name} is such a list, give it as --data." if tables else "")
        )
    # Folders beside the splits, of masks say, must not add classes.
    used = [root for part, root in labelled.items() if split_kind(part) or part in (WHOLE, options.split)]
    spellings = Counter({child.name: 0 for root in used for child in subfolders(root)})
    for child in (child for root in used for child in subfolders(root)):
        spellings[child.name] += sum(1 for _ in child.iterdir())
    classes, notes = map_classes(spellings, options.classes, name), list[str]()

    def read(part: str) -> Split:
        pictures = sorted(_pictures(labelled[part], notes), key=lambda picture: classes.label_of[picture[0]])
        source = PictureFiles.checked([file for _, file in pictures], options.bit_depth)
        return Split.whole(source, classes.labels(name for name, _ in pictures), classes.names)

    dataset = from_parts(name, labelled, read, options, [part for part in roots if part not in labelled])
    return classes.marked(replace(dataset, notes=(*dataset.notes, classes.note, *notes)))


def unwrapped(folder: Path, classes: tuple[str, ...] = ()) -> Path:
    """Past the lone folders that unpacking leaves around the data."""
    for _ in range(_DEEPEST_WRAPPER):
        inner = subfolders(folder)
        if len(inner) != 1 or not subfolders(inner[0]) or _is_class(inner[0].name, classes):
            break
        if split_kind(inner[0].name) and split_kind(inner[0].name) != split_kind(folder.name):
            break
        folder = inner[0]
    return folder


def _is_class(name: str, classes: tuple[str, ...]) -> bool:
    return name in classes or (class_number(name) is not None and len(name) < 4)


def _holds_splits(folder: Path, classes: tuple[str, ...]) -> bool:
    """A class may be called train too, or positive_test."""
    children = subfolders(folder)
    kinds = {child: split_kind(child.name) for child in children}
    nested = [kinds[child] for child in children if subfolders(child)]
    if all(child.name in classes for child in children):
        return False
    if not nested:
        return None not in kinds.values() and len(set(kinds.values())) > 1
    return len(set(nested) - {None}) > 1 or 2 * sum(map(bool, nested)) >= len(nested)


def _has_classes(root: Path, known: set[str], classes: tuple[str, ...]) -> bool:
    """Folders such as `test/images` are no classes of the training part."""
    names = [child.name for child in subfolders(root)]
    return any(not known or plain_name(name) in known or _is_class(name, classes) for name in names)


def holds_pictures(folder: Path) -> bool:
    files = (file for depth in (1, 2, 3) for file in folder.glob("[!.]*/" * depth + "*"))
    return any(file.suffix.lower() in SUFFIXES for file in files)


def _pictures(root: Path, notes: list[str]) -> list[tuple[str, Path]]:
    files = [(child.name, file) for child in subfolders(root) for file in _files(child)]
    pictures = [(name, file) for name, file in files if file.suffix.lower() in SUFFIXES]
    skipped = [(name, file) for name, file in files if file.suffix.lower() not in SUFFIXES]
    stems = {file.with_suffix("") for _, file in pictures}
    unread = [
        (name, file)
        for name, file in skipped
        if file.suffix.lower() not in _ANNOTATIONS and file.with_suffix("") not in stems
    ]
    lost_classes = {name for name, _ in unread} - {name for name, _ in pictures}
    if unread and (len(unread) >= len(pictures) or lost_classes):
        suffix = Counter(file.suffix.lower() for _, file in unread).most_common(1)[0][0]
        kind = f"{_OTHER_FORMATS.get(suffix, suffix[1:].upper())} ({suffix})" if suffix else "without an extension"
        raise InputError(
            f"{len(unread):,} of the {len(files):,} files in {root} cannot be read as pictures"
            f"{f', among them all of {min(lost_classes)!r}' if lost_classes else ''}: most are {kind}. "
            f"Convert them to {FORMAT_NAMES}, or remove them."
        )
    check_image_count(len(pictures), str(root))
    loose = [file for file in visible(root) if file.suffix.lower() in SUFFIXES and file.is_file()]
    for left_out, why in (
        ([file for _, file in skipped], "in no picture format"),
        (loose, "outside the class folders"),
    ):
        if left_out:
            notes.append(f"Left out: {len(left_out):,} file(s) {why}, such as {left_out[0].name}.")
    return pictures


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in _SYSTEM_NAMES)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def _files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return []
    return [file for path in visible(folder) for file in (_files(path, (*above, real)) if path.is_dir() else [path])]
