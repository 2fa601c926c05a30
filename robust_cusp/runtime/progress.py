"""How long work tells whoever is watching how far it has come."""

from collections.abc import Callable

Advance = Callable[[float], None]
"""Called with the amount of work just finished."""

Progress = Callable[[str, float], Advance]
"""Called with a task's name and its total amount of work."""


def unwatched(amount: float) -> None:
    """Progress that nobody displays."""


def silent(name: str, total: float) -> Advance:
    return unwatched
