"""Files that name a model's classes in the order of its outputs."""

import json
import re
from pathlib import Path
from typing import Any

from robust_cusp.errors import InputError

_NUMBERED = re.compile(r"(\d+)(?:\s*[,;:=\t.)]\s*|\s+)(\S.*)")
_HEADER = re.compile(
    r"((id|index|idx|label|class)\W+)?(class(es)?|labels?|names?|(class|label)[ _]?names?)", re.IGNORECASE
)


def listed_classes(text: str, path: Path) -> list[str]:
    """One name a line, with or without its number in front; one line of names; or JSON."""
    if path.suffix.lower() == ".json":
        return _from_json(text, path)
    lines = [line for line in (line.strip().rstrip(",;\t ") for line in text.splitlines()) if line]
    if len(lines) == 1:
        lines = re.split(r"[,;\t]", lines[0].strip("[]"))
    elif lines and _HEADER.fullmatch(lines[0].strip('"')):
        lines = lines[1:]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    # "20 km/h" and "30 km/h" are names: numbers count only if they count the lines.
    if len(numbered) == len(lines) and (
        names := _in_order({int(match[1]): match[2] for match in numbered}, len(lines))
    ):
        lines = names
    return [_unquoted(line.strip()) for line in lines]


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"" else name


def _in_order(names: dict[int, Any], count: int) -> list[Any]:
    first = min(names, default=0)
    counts_them = first in (0, 1) and sorted(names) == list(range(first, first + count))
    return [names[number] for number in sorted(names)] if counts_them else []


def _from_json(text: str, path: Path) -> list[str]:
    try:
        content = json.loads(text)
        if isinstance(content, dict):
            content = content.get("id2label", content)
            by_name = all(isinstance(number, int) for number in content.values())
            numbered = {int(value if by_name else key): key if by_name else value for key, value in content.items()}
            content = _in_order(numbered, len(content))
        if isinstance(content, list) and content and all(isinstance(name, str) for name in content):
            return content
    except (ValueError, AttributeError, RecursionError):
        pass
    raise InputError(f'{path} names no classes. Give JSON such as ["cat", "dog"] or {{"0": "cat", "1": "dog"}}.')
