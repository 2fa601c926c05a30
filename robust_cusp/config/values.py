"""Option values, from the command line, a TOML file or Python. A parser's ValueError names the form it expects."""

import codecs
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from robust_cusp.attacks.registry import ATTACKS, CLEAN, EIGHT_BIT, REPLAY, TRANSFER, attack_named
from robust_cusp.data.class_lists import listed_classes
from robust_cusp.errors import InputError, unknown_name
from robust_cusp.evaluation.settings import Limits
from robust_cusp.models.networks.recipe import BACKBONES
from robust_cusp.runtime.storage import read_text
from robust_cusp.scores.names import SCORES
from robust_cusp.threats.epsilon import parse_eps, parse_number

Parser = Callable[..., Any]
# A score's name heads a column beside these.
_SAMPLE_COLUMNS = (
    "model", "attack", "norm", "eps", "index", "label", "prediction", "perturbation", "target_score", "breaking_eps",
    "broken_by", "queries", "seed", "source_file", "target",
)  # fmt: skip
_MAX_CLASSES_BYTES, _MOST_THREATS = 2**24, 50
_CHANNELS_FORM = "one number, or one for each channel, such as 0.49,0.48,0.45"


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


def gate(value: Any) -> Limits:
    """A share, or several, each of which may name its epsilon. From Python or TOML, also shares by epsilon."""
    typed = [f"{limit}@{eps}" for eps, limit in value.items()] if isinstance(value, Mapping) else items(value)
    lists = [items(part) for part in (typed if isinstance(value, Mapping | list | tuple) else [value])]
    if not all(lists) or not lists or any(re.match(r"0,[0-9]", ",".join(one)) for one in lists):
        raise ValueError("a share with a decimal point, such as 0.5 for 50%")
    if any(len({"@" in part for part in one}) > 1 for one in lists):
        raise ValueError("each share with its own epsilon, such as 0.5@1/255,0.5@2/255")
    limits: list[tuple[float, float | None]] = []
    for limit, at, eps in (part.partition("@") for one in lists for part in one):
        try:
            (size,) = parse_eps(eps) if at else (None,)
        except ValueError:
            raise ValueError("one epsilon after the @, such as 0.5@2/255") from None
        limits.append((share(limit), size))
    return limits[0][0] if len(limits) == 1 and limits[0][1] is None else tuple(dict.fromkeys(limits))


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
    return lambda value: tuple(parser(item) for item in (value if isinstance(value, list | tuple) else [value]))


def choice(kind: str, known: Iterable[str]) -> Parser:
    def parse(value: Any) -> str:
        if str(value).lower() not in known:
            raise unknown_name(kind, str(value), known)
        return str(value).lower()

    return parse


def backbone(value: Any) -> str:
    if ":" in text(value):
        return value.strip()
    if value.lower() not in BACKBONES:
        raise unknown_name("backbone", value, [*BACKBONES, "timm:NAME", "torchvision:NAME", "FILE.py:FUNCTION"])
    return value.lower()


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("some text")
    return value


def source(value: Any) -> Any:
    """A name or a path; from Python, also the thing itself."""
    return text(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def channels_of_each(value: Any) -> tuple[tuple[float, ...], ...]:
    """[0.5, 0.4, 0.3] is one model's channels, not three models."""
    if hasattr(value, "flatten"):
        value = value.flatten().tolist()
    if isinstance(value, list | tuple) and not any(isinstance(item, str | list | tuple) for item in value):
        try:
            numbers = tuple(map(float, value))
        except (TypeError, OverflowError):
            raise ValueError(_CHANNELS_FORM) from None
        if not all(map(math.isfinite, numbers)):
            raise ValueError(_CHANNELS_FORM)
        return (numbers,)
    return repeated(_channel_values)(value)


def _channel_values(value: Any) -> tuple[float, ...]:
    """Takes 0.5, 0.4,0.5,0.6 or a pasted tuple. "none" leaves one of several models as it is."""
    if str(value).lower() == "none":
        return ()
    try:
        return tuple(parse_number(part) for part in re.split(r"[,\s]+", str(value).strip(" ()[],")))
    except ValueError:
        raise ValueError(_CHANNELS_FORM) from None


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


def attacks(value: Any) -> dict[str, Any]:
    """What was given for each, by the name that its rows will carry."""

    def registered(typed: str) -> str | None:
        return None if ".py:" in typed else REPLAY if typed.lower() == REPLAY else attack_named(typed).name

    return _by_name("attack", value, registered, [*ATTACKS, CLEAN, EIGHT_BIT, TRANSFER, REPLAY])


def scores(value: Any) -> dict[str, Any]:
    def registered(typed: str) -> str | None:
        return None if ":" in typed else choice("score", (*SCORES, "all"))(typed)

    return _by_name("score", value, registered, [*SCORES, *_SAMPLE_COLUMNS, "all"])


def _by_name(kind: str, value: Any, registered: Callable[[str], str | None], taken: list[str]) -> dict[str, Any]:
    """A built-in one stands for itself. One of the user's is a function, or its FILE.py:FUNCTION."""
    if isinstance(value, str) and not (value := items(value)):
        raise ValueError("one or more names, separated by commas")
    listed = value if isinstance(value, Iterable) and not callable(value) else [value]
    found: dict[str, Any] = {}
    for key, given in value.items() if isinstance(value, Mapping) else ((None, one) for one in listed):
        if not (isinstance(given, str) or callable(given)):
            raise ValueError("names or functions")
        if isinstance(given, str) and (known := registered(given := given.strip())):
            found[known] = known
            continue
        name = str(key or (given.rpartition(":")[2] if isinstance(given, str) else function_name(given)))
        others = [other.lower() for other in (*taken, *found) if found.get(other) != given]
        if name.lower() in others or name.endswith("_threshold") or not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise InputError(
                f"Your {kind} cannot be called {name!r}. Give it a name of its own, of letters and digits"
                + ("." if isinstance(given, str) else f", as in {kind}s={{'mine': function}}.")
            )
        found[name] = given
    return found


def function_name(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def class_names(value: Any, encoding: str = "utf-8-sig") -> tuple[str, ...]:
    """A comma list, or a file."""
    names = items(list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value)
    # Typed twice, a name is a slip. But a published list may repeat one, as ImageNet's does with crane.
    for name in (name for name, count in Counter(names).items() if count > 1 and isinstance(value, str)):
        raise InputError(f"--classes lists {name!r} twice. Give each of the model's outputs a name of its own.")
    if len(names) == 1:
        if not (path := Path(names[0]).expanduser()).is_file() or path.stat().st_size > _MAX_CLASSES_BYTES:
            raise InputError(
                f"--classes {names[0]} is no file of up to 16 MiB. Give a comma list, or a file with one name a line."
            )
        names = listed_classes(read_text(path, encoding), path)
    if len(set(names)) < 2:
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
    if not isinstance(value, Mapping) or not all(isinstance(table, Mapping) for table in value.values()):
        raise ValueError('tables such as [attack-settings."art:DeepFool"]')
    for name in value:
        if not attack_named(name).is_library:
            raise InputError(f"attack-settings are for library attacks, not {name}. Use --steps or --effort.")
    return {attack_named(name).name: dict(table) for name, table in value.items()}


def threats(value: Any) -> tuple[dict[str, Any], ...]:
    if (
        not isinstance(value, list)
        or not 0 < len(value) <= _MOST_THREATS
        or not all(isinstance(one, Mapping) for one in value)
    ):
        raise ValueError(f"up to {_MOST_THREATS} tables, each under a line [[threats]]")
    return tuple({str(key).replace("-", "_"): given for key, given in one.items()} for one in value)
