"""The options of `robust-cusp harden` for a model that was reviewed."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from robust_cusp.config.options import Options, flag_of
from robust_cusp.data.split import Dataset
from robust_cusp.models.loading.formats import format_of
from robust_cusp.report.steps import TRAINING_IMAGES

_OF_ONE_MODEL = ("model", "weights", "weights_key", "output", "mean", "std")
_AS_TYPED = (
    "bgr",
    "no_bgr",
    "trust_model",
    "encoding",
    "classes",
    "resize",
    "crop",
    "layout",
    "bit_depth",
    "label_column",
    "norm",
    "min_clean_accuracy",
)


def harden_options(options: Options, dataset: Dataset) -> list[str] | None:
    """`options` are those of one model. None if that cannot be hardened."""
    if not options.model or not format_of(options.model[0]).can_be_hardened:
        return None
    given = {name: values[0] for name in _OF_ONE_MODEL if (values := getattr(options, name)) and values[0]}
    given |= {"data": (data := _training_data(options.data, dataset))}
    given |= {
        name: options.as_typed(name)
        for name in _AS_TYPED
        if name in options.given() and options.as_typed(name) is not False
    }
    given |= {"split": options.split} if options.split and data == options.data else {}
    return [word for name, value in given.items() for word in _words(name, value)]


def _words(name: str, value: object) -> Iterator[str]:
    yield flag_of(name)
    if value is not True:
        yield ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _training_data(spec: object, dataset: Dataset) -> str:
    """Never the reviewed images themselves, which the next review needs unseen."""
    if spec is None:
        return "fashion-mnist"
    if not isinstance(spec, str):
        return TRAINING_IMAGES
    if dataset.train is not None or dataset.has_training_part:
        return spec
    path = Path(spec)
    sibling = path.parent / re.sub(r"(?<![a-z])(test|val|valid|validation)(?![a-z])", "train", path.name)
    if sibling == path or not sibling.expanduser().exists():
        return TRAINING_IMAGES
    return spec.removesuffix("-test.npz") if spec.endswith("-test.npz") else os.fspath(sibling)
