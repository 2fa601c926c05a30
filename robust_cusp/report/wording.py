"""Numbers and names in sentences."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from robust_cusp.evaluation.settings import NO_ANSWER
from robust_cusp.threats.epsilon import NORM_NAMES, format_eps


@dataclass(frozen=True)
class Finding:
    id: str
    severity: str
    """critical, warning or info."""
    message: str

    def as_dict(self) -> dict[str, str]:
        return asdict(self)


def percent(share: float) -> str:
    return "–" if math.isnan(share) else f"{share:.1%}"


def decimal(value: float, digits: int = 2) -> str:
    return "–" if math.isnan(value) else f"{value:.{digits}f}"


def interval(row: Any, name: str) -> str:
    return f"{percent(row[f'{name}_low'])} to {percent(row[f'{name}_high'])}"


def with_interval(row: Any, name: str) -> str:
    return "–" if math.isnan(row[name]) else f"{percent(row[name])} ({interval(row, name)})"


def eps_text(norm: str, eps: float) -> str:
    return f"{NORM_NAMES[norm]} ε = {format_eps(eps)}"


def eps_in_words(norm: str, eps: float) -> str:
    if norm == "linf":
        return f"change each pixel by up to {eps * 255:.3g} of its 255 levels ({eps_text(norm, eps)})"
    return (
        f"change the image by a total distance of up to {format_eps(eps)}, where one pixel from black to white is 1 "
        f"({eps_text(norm, eps)})"
    )


def class_name(names: Sequence[str], prediction: int) -> str:
    return "no answer" if prediction == NO_ANSWER else names[prediction]


def listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last
