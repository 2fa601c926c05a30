"""The one exception that users are meant to see, and help in wording it."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause and the cure; the command line prints it and exits with status 2."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = list(known)
    closest = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
