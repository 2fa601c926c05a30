"""One folder of pictures for each class, with or without `train` and `test` folders above them."""

from pathlib import Path

from robust_cusp.data.classes import map_classes
from robust_cusp.data.limits import check_image_count
from robust_cusp.data.pictures import SUFFIXES, PictureFiles
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_TEST_FOLDERS = ("test", "val", "valid", "validation")


def read_class_folders(folder: Path, order: tuple[str, ...]) -> Dataset:
    children = {child.name.lower(): child for child in _subfolders(folder)}
    roots = [folder]
    if children and set(children) <= {"train", *_TEST_FOLDERS}:
        test = [children[name] for name in _TEST_FOLDERS if name in children and _subfolders(children[name])]
        roots = test[:1] + ([children["train"]] if "train" in children else []) or roots
    class_folders = [child for root in roots for child in _subfolders(root)]
    if not class_folders:
        raise InputError(
            f"{folder} has no class folders, IDX files or labels.csv. Put the pictures in one folder for each class, "
            "or list them in a CSV with the columns file and label."
        )
    classes = map_classes((child.name for child in class_folders), order, str(folder))

    splits, skipped = [], []
    for root in roots:
        files = [(child.name, file) for child in _subfolders(root) for file in _files(child)]
        pictures = [(name, file) for name, file in files if file.suffix.lower() in SUFFIXES]
        skipped += [file for _, file in files if file.suffix.lower() not in SUFFIXES]
        skipped += [file for file in _visible(root) if file.suffix.lower() in SUFFIXES and file.is_file()]
        check_image_count(len(pictures), str(root))
        pictures.sort(key=lambda picture: classes.label_of[picture[0]])
        source = PictureFiles.checked([file for _, file in pictures])
        splits.append(Split.whole(source, classes.labels(name for name, _ in pictures), classes.names))
    notes = [classes.note]
    if skipped:
        notes.append(
            f"{len(skipped)} file(s), such as {skipped[0].name}, were left out: "
            "they are outside the class folders, or not in a supported picture format."
        )
    return Dataset(
        folder.resolve().name, splits[0], splits[1] if splits[1:] else None, tuple(notes), classes.alphabetical
    )


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in _SYSTEM_NAMES)


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def _files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return []
    return [file for path in _visible(folder) for file in (_files(path, (*above, real)) if path.is_dir() else [path])]
