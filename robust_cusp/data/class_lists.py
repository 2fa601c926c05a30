"""Files that name a model's classes in the order of its outputs."""

import json
import re
from pathlib import Path
from typing import Any

from robust_cusp.errors import InputError

# "1 star" is a name, so a bare space follows a number only in a list that counts from 0.
_NUMBER_FIRST = re.compile(r"(?P<number>\d+)(?:\s*[,;:=\t]\s*|[.)]\s+|\s+-\s+|(?P<bare>\s+))(?P<name>\S.*)")
_NUMBER_LAST = re.compile(r"(?P<name>.*\S)\s*[,;:=\t]\s*(?P<number>\d+)(?P<bare>)")
_HEADER = re.compile(r"class(es)?|labels|names|(class|label)[ _]?names?", re.IGNORECASE)


def listed_classes(text: str, path: Path) -> list[str]:
    """One name a line, with or without its number; one line of names; or JSON."""
    if path.suffix.lower() == ".json":
        return _from_json(text, path)
    text = text.strip()
    text = text[1:-1] if text[:1] + text[-1:] in ("[]", "{}") else text
    lines = [line.strip().rstrip(",;\t ") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if len(lines) == 1:
        lines = [part.strip() for part in re.split(r"[,;\t]", lines[0])]
    plain = lines[1:] if lines and _HEADER.fullmatch(_unquoted(lines[0])) else lines
    return [_unquoted(name) for name in _numbered(lines) or _numbered(lines[1:]) or plain]


def _numbered(lines: list[str]) -> list[str]:
    """The names in the order of their numbers, if those count the lines."""
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST) if len(lines) > 1 else ():
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        names = {int(match["number"]): match["name"] for match in matches}
        if len(matches) == len(lines) and (0 in names or not any(match["bare"] for match in matches)):
            return _in_order(names, len(lines))
    return []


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
