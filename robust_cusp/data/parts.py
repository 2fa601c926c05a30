"""Which part of a data set is attacked, and which is for training."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence

from robust_cusp.data.names import first_named, split_kind
from robust_cusp.data.options import DataOptions
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError, unknown_name

_MOST_PARTS = 12
WHOLE = ""
"""The only part of data that has no splits."""


def from_parts(
    name: str, parts: Iterable[str], read: Callable[[str], Split], options: DataOptions, unlabelled: Sequence[str] = ()
) -> Dataset:
    """`parts` are those with labels, as the data names them."""
    parts = list(parts)
    if not parts:
        raise InputError(f"{name} holds no labelled images. Point --data at images whose classes are known.")
    test = _wanted(name, parts, options.split) if options.split else _test_part(name, parts)
    training = [part for part in parts if part != test and split_kind(part) == "train"]
    train = training[0] if len(training) == 1 and options.with_training else None
    attacked, notes = read(test), []
    if test != WHOLE:
        left_out = [f"{part!r}" for part in parts if part not in (test, train)]
        left_out += [f"{part!r} (no labels)" for part in unlabelled]
        notes.append(
            f"The test images are the {len(attacked):,} in {test!r}."
            + (f" Left out: {', '.join(left_out[:8])}." if left_out else "")
        )
    only_training = test if split_kind(test) == "train" and not options.split else None
    for_training = None if train is None else read(train)
    return Dataset(
        name, attacked, for_training, tuple(notes), has_training_part=len(training) == 1, only_training=only_training
    )


def parts_in(title: str, cells: Sequence[str]) -> list[str] | None:
    """Each row's part, if this column holds the splits: its title says so, or its values do."""
    values = set(cells) - {""}
    kinds = {split_kind(value) for value in values} if len(values) < _MOST_PARTS else {None}
    titled = first_named([title], ("split", "partition")) is not None
    hinted = first_named([title], ("set", "subset", "dataset", "usage", "phase", "stage", "fold")) is not None
    if not values or not (titled or (None not in kinds and (hinted or len(kinds) > 1)) or {"train", "test"} <= kinds):
        return None
    spelling: dict[str, str] = {}
    return [spelling.setdefault(unicodedata.normalize("NFKC", cell).lower(), cell or "none") for cell in cells]


def _wanted(name: str, parts: list[str], wanted: str) -> str:
    if parts == [WHOLE]:
        raise InputError(f"{name} has no splits for --split {wanted} to choose from. Leave it out.")
    matches = [part for part in parts if part.lower() == wanted.lower()]
    matches = matches or [part for part in parts if split_kind(wanted) and split_kind(part) == split_kind(wanted)]
    if len(matches) != 1:
        raise unknown_name(f"labelled split of {name}:", wanted, parts)
    return matches[0]


def _test_part(name: str, parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    for kind in ("test", "validation"):
        if matches := [part for part in parts if split_kind(part) == kind]:
            break
    if len(matches) != 1:
        raise InputError(
            f"{name} has the splits {', '.join(map(repr, parts[:8]))}, so it is unclear which to test on. "
            "Name it with --split."
        )
    return matches[0]


def require_test_images(dataset: Dataset) -> None:
    """A model's own training images flatter it."""
    if dataset.only_training:
        raise InputError(
            f"The only labelled images in {dataset.name} are in {dataset.only_training!r}, which the model was "
            f"probably trained on. Give images that it has not seen, or insist with --split {dataset.only_training}."
        )
