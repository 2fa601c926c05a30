"""The usual words for images, labels and splits, in the names of folders, files, columns and arrays."""

import re
import unicodedata
from collections.abc import Iterable

IMAGE_WORDS = ("x", "images", "image", "imgs", "img", "pixel", "pixels", "data", "inputs", "input", "features")
LABEL_WORDS = ("y", "labels", "label", "targets", "target", "cls", "class")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trn", "trainval"], "train"),
    **dict.fromkeys(["test", "testing", "tst", "holdout", "t10k"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation"], "validation"),
}
_RUN_TOGETHER = re.compile(r"([xy])?(train(?:ing)?|test(?:ing)?|val(?:id|idation)?)(set|data|images|imgs|labels|[xy])?")


def words(name: str) -> list[str]:
    """`seg_train`, `PublicTest` and `test1` each hold a word of their own for the split."""
    found = re.findall(r"t10k|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", unicodedata.normalize("NFKC", name))
    runs = (_RUN_TOGETHER.fullmatch(word.lower()) or word.lower() for word in found)
    return [word for run in runs for word in ([run] if isinstance(run, str) else filter(None, run.groups()))]


def split_kind(name: str) -> str | None:
    """train, test or validation."""
    kinds = {_SPLIT_WORDS[word] for word in words(name) if word in _SPLIT_WORDS}
    return "train" if "train" in kinds else kinds.pop() if len(kinds) == 1 else None


def first_named(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The name that is the earliest of `wanted`, whatever its case and punctuation."""
    plain = {"".join(filter(str.isalnum, str(name).lower())): name for name in reversed(list(names))}
    return next((plain[word] for word in wanted if word in plain), None)


def paired_names(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Images and labels by the rest of their names: `x_test` and `y_test` under "test"."""
    names = list(names)

    def by_rest(role: tuple[str, ...]) -> dict[str, str]:
        return {
            "_".join(other for other in words(name) if other != word): name
            for word in reversed(role)
            for name in names
            if word in words(name)
        }

    labels = by_rest(LABEL_WORDS)
    return {rest: (name, labels[rest]) for rest, name in by_rest(IMAGE_WORDS).items() if rest in labels}
