"""Option values, from the command line, a TOML file or Python. A parser's ValueError names the form it expects."""

import codecs
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from robust_cusp.data.class_lists import listed_classes
from robust_cusp.errors import InputError, unknown_name
from robust_cusp.evaluation.settings import SCORES
from robust_cusp.runtime.storage import read_text
from robust_cusp.threats.epsilon import parse_number

Parser = Callable[[Any], Any]
_MAX_CLASSES_BYTES = 2**24


def parsed(name: str, value: Any, parser: Parser) -> Any:
    try:
        return parser(value)
    except InputError:
        raise
    except ValueError as error:
        shown = " ".join(map(str, value)) if isinstance(value, list) else value
        raise InputError(f"--{name.replace('_', '-')} {shown} is not valid. Give {error}.") from error


def whole(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", str(value).strip()) or not least <= int(value) <= most:
            raise ValueError(f"a whole number from {least:,} to {most:,}")
        return int(value)

    return parse


def number(least: float, most: float, form: str = "") -> Parser:
    def parse(value: Any) -> float:
        expected = ValueError(form or f"a number from {least:g} to {most:g}")
        try:
            parsed = parse_number(str(value))
        except ValueError:
            raise expected from None
        if not least <= parsed <= most:
            raise expected
        return parsed

    return parse


share = number(0, 1, "a share from 0 to 1, such as 0.5 for 50%")


def items(value: Any) -> list[str]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(part).strip() for part in parts if str(part).strip()]


def each(parser: Parser) -> Parser:
    def parse(value: Any) -> tuple[Any, ...]:
        if not items(value):
            raise ValueError("one or more values, separated by commas")
        return tuple(dict.fromkeys(parser(item) for item in items(value)))

    return parse


def repeated(parser: Parser) -> Parser:
    return lambda value: tuple(parser(item) for item in (value if isinstance(value, list) else [value]))


def choice(kind: str, known: Iterable[str]) -> Parser:
    def parse(value: Any) -> str:
        if str(value).lower() not in known:
            raise unknown_name(kind, str(value), known)
        return str(value).lower()

    return parse


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("some text")
    return value


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def channel_values(value: Any) -> tuple[float, ...]:
    """Takes 0.5, 0.4,0.5,0.6 or a pasted tuple. "none" leaves one of several models as it is."""
    if str(value).lower() == "none":
        return ()
    try:
        return tuple(parse_number(part) for part in re.split(r"[,\s]+", str(value).strip(" ()[],")))
    except ValueError:
        raise ValueError("one number, or one for each channel, such as 0.49,0.48,0.45") from None


def size(value: Any) -> int | tuple[int, int] | None:
    if str(value).lower() == "none":
        return None
    if not (
        match := re.fullmatch(r"([1-9][0-9]{0,4})(?:\s*[x×,]\s*([1-9][0-9]{0,4}))?", str(value).lower().strip(" []()"))
    ):
        raise ValueError("a size such as 224 or 224x160 (height, then width)")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def rectangle(value: Any) -> tuple[int, int] | None:
    parsed = size(value)
    return (parsed, parsed) if isinstance(parsed, int) else parsed


def pattern_size(value: Any) -> tuple[int, int]:
    parsed = rectangle(value)
    if parsed is None or max(parsed) > 256:
        raise ValueError("a size up to 256x256, such as 16 or 16x32")
    return parsed


def samples(value: Any) -> int | str:
    try:
        return "all" if str(value).lower() == "all" else whole(1, 10**9)(value)
    except ValueError:
        raise ValueError("a number of images, or 'all'") from None


def score(value: str) -> str:
    return value if ":" in value else choice("score", (*SCORES, "all"))(value)


def class_names(value: Any, encoding: str = "utf-8-sig") -> tuple[str, ...]:
    """A comma list, or a file."""
    names = items(value)
    if len(names) == 1:
        if not (path := Path(names[0]).expanduser()).is_file() or path.stat().st_size > _MAX_CLASSES_BYTES:
            raise InputError(
                f"--classes {names[0]} is no file of up to 16 MiB. Give a comma list, or a file with one name a line."
            )
        names = listed_classes(read_text(path, encoding), path)
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise InputError(f"--classes lists {name!r} twice. Give each of the model's outputs a name of its own.")
    if len(names) < 2:
        raise ValueError("two or more different names, one for each of the model's outputs")
    return tuple(names)


def encoding(value: Any) -> str:
    try:
        "".encode(name := codecs.lookup(str(value)).name)
    except LookupError:
        raise ValueError("the name of an encoding, such as cp1252 or utf-16") from None
    return "utf-8-sig" if name == "utf-8" else name


def key(value: Any) -> str:
    """A name, or a position in a tuple."""
    return text(str(value))


def pair(value: str) -> tuple[str, str]:
    source, _, target = (part.strip() for part in value.replace(">", ":").partition(":"))
    if not source or not target or source == target:
        raise ValueError("pairs of different classes, such as 1:7,4:9 or '1>7,4>9'")
    return source, target


def tables(value: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(value, dict) or not all(isinstance(table, dict) for table in value.values()):
        raise ValueError('tables such as [attack-settings."art:DeepFool"]')
    return value
